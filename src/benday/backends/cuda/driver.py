"""A card, through NVIDIA's bindings of the driver. Nothing of theirs is imported until one is asked for."""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib import import_module
from typing import Any, Literal

from benday.base.errors import Error, MemoryLimitError, ToolchainError
from benday.base.sizes import format_bytes

OLDEST_DRIVER, OLDEST_CARD, OLDEST_WITH_BFLOAT16 = 13000, 75, 80
OUT_OF_MEMORY, NO_DEVICE = 2, 100
OR_CPU = "or use device='cpu'"
CHECK_VISIBILITY = f"Check nvidia-smi and CUDA_VISIBLE_DEVICES, {OR_CPU}."
UNTESTED = (
    "The CUDA back end has passed its tests only in emulation, and has not yet run on a real card. Benday checks "
    "a few steps on each new card before it trains, but compare a short run with device='cpu' before you rely on it."
)


def from_nvidia(module: str) -> Any:
    try:
        return import_module(f"cuda.{module}")
    except ImportError as error:
        raise missing_extra(error) from error


def missing_extra(error: Exception) -> ToolchainError:
    return ToolchainError(
        f"device='cuda' needs NVIDIA's libraries ({str(error).splitlines()[0]}). "
        "Install them with pip install 'benday[cuda]' (in a clone: pip install '.[cuda]')."
    )


class DriverError(ToolchainError):
    """A call to NVIDIA's driver failed. `status` is the driver's error code."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


def _call(driver: Any, name: str, *arguments: Any) -> Any:
    status, *results = getattr(driver, name)(*arguments)
    if status == OUT_OF_MEMORY:
        raise MemoryLimitError(
            f"The card's memory ran out in {name}. Close other programs that use it, or use a smaller batch or model.",
            0,
        )
    if status:
        raise DriverError(
            f"NVIDIA's driver answered {name} with {status.name}. Start a new process, {OR_CPU}. "
            "If nvidia-smi shows a working card, please report this.",
            int(status),
        )
    return results[0] if len(results) == 1 else results


class Card:
    """One GPU. All calls go through its primary context, which other libraries in the process share."""

    def __init__(self, driver: Any, number: int) -> None:
        self.driver, self.call, self.number = driver, partial(_call, driver), number
        device, attribute = self.call("cuDeviceGet", number), driver.CUdevice_attribute
        major = self.call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
        minor = self.call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
        self.architecture: int = 10 * major + minor
        if self.architecture < OLDEST_CARD:
            raise ToolchainError(
                f"Card {number} has compute capability {major}.{minor}, and CUDA 13 needs 7.5, as in a T4 or an RTX "
                f"20. Choose another card, {OR_CPU}."
            )
        self.name: str = self.call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode(errors="replace")
        self.driver_version: int = self.call("cuDriverGetVersion")
        self._context = self.call("cuDevicePrimaryCtxRetain", device)
        #: Freeing memory waits for every stream, which would break a capture. So it is put off until that has ended.
        self._capturing, self._put_off = threading.RLock(), list[Callable[[], object]]()
        self._is_capturing = False
        #: How many kinds of product cuBLASLt has had no algorithm for, so that a slower kernel of ours stood in.
        self.library_refusals = 0

    @property
    def low_precision(self) -> Literal["bfloat16", "float16"]:
        """The better 16-bit type of those that its tensor cores multiply."""
        return "bfloat16" if self.architecture >= OLDEST_WITH_BFLOAT16 else "float16"

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the card's context current, as every other call needs. The thread's own comes back afterwards."""
        self.call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self.driver.cuCtxPopCurrent()

    def free_with(self, owner: object, free: Callable[[], object]) -> None:
        weakref.finalize(owner, self._free, free).atexit = False

    def _free(self, free: Callable[[], object]) -> None:
        with self._capturing, suppress(Error):  # after a fault or a fork, there is nothing left to free
            if self._is_capturing:
                self._put_off.append(free)
                return
            with self.current():
                free()

    def allocate(self, name: str, size: int, *flags: int) -> int:
        try:
            return int(self.call(name, size, *flags))
        except MemoryLimitError as error:
            where = "of the card's memory" if name == "cuMemAlloc" else "of page-locked memory"
            raise MemoryLimitError(
                f"{format_bytes(size)} more {where} could not be had. Close other programs that use it, or use a "
                "smaller batch or model.",
                size,
            ) from error

    def capture(self, stream: Any, enqueue: Callable[[], object]) -> "Graph":
        with self._capturing:
            try:
                self._is_capturing = True
                self.call(
                    "cuStreamBeginCapture", stream, self.driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
                )
                try:
                    enqueue()
                except BaseException:
                    if not (ended := self.driver.cuStreamEndCapture(stream))[0]:
                        self.driver.cuGraphDestroy(ended[1])
                    raise
                return Graph(self, self.call("cuStreamEndCapture", stream))
            finally:
                self._is_capturing = False
                while self._put_off:
                    self._free(self._put_off.pop())


class Graph:
    """An instantiated CUDA graph, which is destroyed when this is dropped."""

    def __init__(self, card: Card, captured: Any) -> None:
        try:
            self.handle = card.call("cuGraphInstantiate", captured, 0)
        finally:
            card.driver.cuGraphDestroy(captured)
        card.free_with(self, partial(card.call, "cuGraphExecDestroy", self.handle))


def find_card(number: int | None, local_rank: int) -> Card:
    """Return the card of that number. With no `number`, the ranks of a machine take its cards in turn."""
    count = _card_count()
    if (number or 0) >= count:
        raise ToolchainError(f"There is no card {number}, counting from 0. {CHECK_VISIBILITY}")
    return _card(local_rank % count if number is None else number)


def all_cards() -> list[Card]:
    return [_card(number) for number in range(_card_count())]


def _card_count() -> int:
    """Start the driver, and return how many cards it sees. Raise if there are none."""
    driver = from_nvidia("bindings.driver")
    try:
        version = _call(driver, "cuDriverGetVersion")
    except RuntimeError as error:
        raise ToolchainError(
            f"NVIDIA's driver is not installed, or very old. Install release 580 or later, {OR_CPU}."
        ) from error
    if version < OLDEST_DRIVER:
        raise ToolchainError(
            f"NVIDIA's driver is for CUDA {version // 1000}.{version % 1000 // 10}, and Benday needs CUDA 13. "
            f"Install release 580 or later, {OR_CPU}."
        )
    try:
        _call(driver, "cuInit", 0)
        count = _call(driver, "cuDeviceGetCount")
    except DriverError as error:
        if error.status != NO_DEVICE:
            raise
        count = 0
    if not count:
        raise ToolchainError(f"The driver sees no card. {CHECK_VISIBILITY}")
    return int(count)


@cache
def _card(number: int) -> Card:
    card = Card(from_nvidia("bindings.driver"), number)
    warnings.warn(UNTESTED, stacklevel=1)
    return card
