"""This machine's memory bandwidth: the rate at which all threads together read a block far larger than the caches."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

from benday.backends.cache import current_cache
from benday.backends.cpu.memory import allocate
from benday.backends.cpu.toolchain import Build, Toolchain
from benday.base.system import default_threads

BYTES = 1 << 30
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
PREFETCH_DISTANCES = (0, 4096)


class StreamingRead:
    """Call it for the bytes a second of one read, with software prefetching or without, whichever is faster."""

    def __init__(self):
        self._library = Build(Toolchain("", current_cache()), SOURCE, ["-O2"], []).finish()
        signature = ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
        self._read, self._threads = signature(self._library.address("read_all")), default_threads()
        self._block, self._pool = allocate(BYTES), ThreadPoolExecutor(self._threads)
        self._block[:] = 1

    def _rate(self, ahead):
        share, address = BYTES // self._threads // 64 * 64, self._block.ctypes.data
        start = time.perf_counter()
        list(self._pool.map(lambda thread: self._read(address + thread * share, share, ahead), range(self._threads)))
        return share * self._threads / (time.perf_counter() - start)

    def __call__(self):
        return max(map(self._rate, PREFETCH_DISTANCES))


if __name__ == "__main__":
    read = StreamingRead()
    print(f"{max(read() for _ in range(5)) / 1e9:.1f} GB/s")
