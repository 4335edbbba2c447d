"""State that layers keep from one step of generation to the next."""

from benday.ir.network import NEXT
from benday.ir.types import FLOAT32
from benday.nn.context import current_scope
from benday.nn.module import join_names
from benday.nn.operations.indexing import IndexCopy
from benday.nn.operations.sizes import Shape, Size
from benday.nn.tensor import Input, Tensor, apply


class Cache:
    """A layer asks for state by a name of its own. The runtime keeps it, starting from zeros.

    `slots` are the places that this step's tokens take, among the `capacity` tokens that there is room for.
    """

    def __init__(self, slots: Tensor, capacity: Size) -> None:
        self.slots, self.capacity = slots, capacity
        #: The further outputs of the step: the next value of each piece of state.
        self.updates: dict[str, Tensor] = {}

    def read(self, name: str, shape: Shape) -> Tensor:
        """Return the running module's state of that name, as the last step left it."""
        return Input(join_names(current_scope(), name), shape, FLOAT32)

    def write(self, name: str, value: Tensor) -> Tensor:
        self.updates[NEXT + join_names(current_scope(), name)] = value
        return value

    def append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Add this step's keys and values, [batch, heads, tokens, features], and return those of all slots."""
        return self._appended("keys", keys), self._appended("values", values)

    def _appended(self, name: str, new: Tensor) -> Tensor:
        batch, heads, _, features = new.shape
        old = self.read(name, (batch, heads, self.capacity, features))
        return self.write(
            name, apply(IndexCopy(), old.transpose(0, 2), self.slots, new.transpose(0, 2)).transpose(0, 2)
        )

    def keep(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return an encoder's keys and values from the cache, where a call before the first step has put them."""
        self.write("keys", keys)
        self.write("values", values)
        return self.read("keys", keys.shape), self.read("values", values.shape)
