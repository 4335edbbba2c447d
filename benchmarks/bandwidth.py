"""This machine's memory bandwidth: the rate at which all threads together read a block far larger than the caches."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

from benday.backends.cache import current_cache
from benday.backends.cpu.memory import allocate
from benday.backends.cpu.toolchain import Build, working_toolchain
from benday.base.system import default_threads

BYTES, PREFETCH_DISTANCE = 1 << 30, 4096
SOURCE = """
#include "lanes.h"
EXPORTED u32 read_all(const char *from, i64 bytes, i64 ahead) {
    word_lanes sum = {0};
    for (i64 at = 0; at < bytes; at += 64) {
        if (ahead) __builtin_prefetch(from + at + ahead, 0, 2);
        FOR_EACH(part, 64 / (int)sizeof sum) sum += ((const word_lanes *)(from + at))[part];
    }
    u32 total = 0;
    FOR_EACH(lane, LANE_COUNT) total += sum[lane];
    return total;
}
"""
#: A measurement reads the block so many times, which takes about as long as a few tokens of a small model.
PASSES = 6


class StreamingRead:
    """Measures the bytes a second of a streaming read."""

    def __init__(self):
        self._library = Build(working_toolchain("", current_cache()), SOURCE, ["-O2"], []).finish()
        signature = ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
        self._read, self._threads = signature(self._library.address("read_all")), default_threads()
        self._block, self._pool = allocate(BYTES), ThreadPoolExecutor(self._threads)
        self._block[:] = 1

    def rate(self, prefetches):
        """Some processors read faster with software prefetching, and some without."""
        share, address = BYTES // self._threads // 64 * 64, self._block.ctypes.data

        def read_share(thread):
            for _ in range(PASSES):
                self._read(address + thread * share, share, PREFETCH_DISTANCE if prefetches else 0)

        start = time.perf_counter()
        list(self._pool.map(read_share, range(self._threads)))
        return PASSES * share * self._threads / (time.perf_counter() - start)


if __name__ == "__main__":
    read = StreamingRead()
    print(f"{read.rate(True) / 1e9:.1f} GB/s with software prefetching, and {read.rate(False) / 1e9:.1f} without")
