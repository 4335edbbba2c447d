"""Where a model runs."""

import math
import re
from dataclasses import dataclass, replace

from benday.backends.backend import Backend
from benday.backends.cpu.backend import TARGET, CpuBackend
from benday.backends.cpu.blas import blas_library, with_blas
from benday.backends.cuda.backend import TARGET as CUDA_TARGET
from benday.backends.cuda.backend import CudaBackend
from benday.backends.cuda.driver import Card, find_card
from benday.base.arguments import whole_number
from benday.base.errors import InputError, ToolchainError
from benday.base.sizes import parse_bytes
from benday.base.system import bfloat16_method, default_threads
from benday.distributed.replicas import Replicas
from benday.ir.target import Target
from benday.ir.types import BFLOAT16, DType

MOST_THREADS = 1024
DEVICES = re.compile(r"cpu|cuda(?::([0-9]{1,4}))?")


@dataclass(frozen=True)
class Machine:
    """The user's `device`, `threads` and `memory_limit`. For a GPU, the threads are those that compile."""

    device: str = "cpu"
    threads: int | None = None
    memory_limit: int | str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.device, str) or not DEVICES.fullmatch(self.device):
            raise InputError(f"device is {self.device!r}. Give 'cpu', 'cuda', or a card's number as in 'cuda:1'.")
        _ = self.limit_bytes  # a bad one is refused before any work

    @property
    def limit_bytes(self) -> int | None:
        return None if self.memory_limit is None else parse_bytes("memory_limit", self.memory_limit)

    def backend(
        self,
        replicas: Replicas | None = None,
        low_precision: DType | None = None,
        has_gemv: bool = False,
        may_use_blas: bool = True,
    ) -> Backend:
        """Return the back end for this device. `low_precision` is the 16-bit type of mixed precision."""
        usual = replicas.threads if replicas else default_threads()
        threads = usual if self.threads is None else whole_number("threads", self.threads, 1, MOST_THREADS)
        if self.device == "cpu":
            target = replace(TARGET, has_gemv=has_gemv)
            if low_precision != BFLOAT16:  # no processor's float16 products are used, so rounding would only cost
                uses_blas = may_use_blas and not has_gemv and blas_library()
                return CpuBackend(threads, with_blas(target) if uses_blas else target)
            target = _with_16_bit_logits(target)
            if bfloat16_method() == "arm dots":  # Winograd's products would be float32, and save less than dots do
                target = replace(target, fewest_winograd_channels=math.inf)
            return CpuBackend(threads, target, BFLOAT16, bfloat16_method=bfloat16_method())
        target = _with_16_bit_logits(CUDA_TARGET) if low_precision else CUDA_TARGET
        return CudaBackend(threads, self._card_number, replicas.local_rank if replicas else 0, low_precision, target)

    @property
    def _card_number(self) -> int | None:
        number = self.device.partition(":")[2]
        return int(number) if number else None

    def card(self, replicas: Replicas | None = None) -> Card | None:
        """Return this rank's GPU. There is none for the CPU, or where a job is only planned for a GPU elsewhere."""
        if self.device == "cpu":
            return None
        try:
            return find_card(self._card_number, replicas.local_rank if replicas else 0)
        except ToolchainError:
            return None


def _with_16_bit_logits(target: Target) -> Target:
    """Return the target whose chunks of the output head have twice the logits, in as many bytes."""
    return replace(target, head_chunk_logits=2 * target.head_chunk_logits)


ALL_CORES = Machine()
