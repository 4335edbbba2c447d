"""Describes an attention op, or its gradient, to native/attention.cuh."""

import math
from collections.abc import Iterable, Sequence

from benday.backends.codegen.attention import ROLES as SHARED_ROLES
from benday.backends.codegen.attention import band_of, leading_axes, roles_of
from benday.backends.codegen.c_source import stored_type
from benday.backends.codegen.syntax import ZERO, Address, Apply, Do, Expression, For, Number, Statement
from benday.backends.codegen.writer import Loop
from benday.backends.cuda.tiles import SMALLEST_TILE, tile_bytes, tile_headers
from benday.backends.cuda.writer import PACK, GridWriter, Kernel, Workshop, power_of_two
from benday.base.sizes import ceil_divide
from benday.ir.access import Access
from benday.ir.nodes import COPY, FusedKernel
from benday.ir.types import FLOAT64, INT32, widened

#: Three tiles with rows so long fit the 64 KiB of shared memory that the oldest cards give a block.
TILE_ROW_BYTES = 256
#: Chunks of each result that a block holds in registers. The blocks of a wider head each work out the scores again.
MOST_HELD = 2
ROLES = (*SHARED_ROLES, "statistics")
MULTIPLIED = ("queries", "keys", "values", "gradient")


class AttentionGrid:
    """Builds the CUDA kernels of an attention op or of its gradient."""

    def __init__(self, workshop: Workshop, node: FusedKernel) -> None:
        self.workshop, self.op = workshop, node.op
        given = zip(roles_of(node.op), (*node.reads, *node.writes), strict=True)
        self.accesses = {role: access.broadcast(access.shape) for role, access in given}
        (*leading, self.queries, self.depth), values = node.reads[0].shape, node.reads[2]
        self.heads, (self.keys, self.width) = math.prod(leading), values.shape[-2:]
        self.key_heads = math.prod(values.shape[:-2])
        self.dtype = workshop.product_type(node.reads[:3], node.reads[0])
        self.tile = power_of_two(max(self.queries, self.keys), 32, TILE_ROW_BYTES // widened(self.dtype).itemsize)
        self.chunk = power_of_two(max(self.depth, self.width), SMALLEST_TILE, self.tile)

    def build(self) -> list[Kernel]:
        if self.op.type == "Attention":
            return [self._kernel("attend({tile})", self.queries, self.width)]
        scratch = self.workshop.scratch_value(widened(self.dtype), self.heads * self.queries)
        means, wanted = Access(scratch, (), ()), self.op.attributes["wanted"]
        columns = self.depth if "queries" in wanted else 1
        kernels = [self._kernel("differentiate_queries({tile}, {means})", self.queries, columns, means)]
        if columns := max(self.depth * ("keys" in wanted), self.width * ("values" in wanted)):
            call = "differentiate_keys({tile}, {part}, {means}, key_sums, {is_last})"
            together = self.heads // self.key_heads if "sums_heads" in self.op.attributes else 1
            kernels.append(self._kernel(call, self.keys, columns, means, self.op.attributes["parts"], together))
        return kernels

    def _kernel(
        self, call: str, rows: int, columns: int, means: Access | None = None, parts: int = 1, together: int = 1
    ) -> Kernel:
        """Return a kernel with a block for each `together` heads, part, tile of `rows` and group of `columns`."""
        writer, top, held = GridWriter(), list[Statement](), min(ceil_divide(columns, self.chunk), MOST_HELD)
        counts = self.heads // together, parts, ceil_divide(rows, self.tile), ceil_divide(columns, self.chunk * held)
        heads, part, tile, group = writer.each_block(top, [Loop(count, {}) for count in counts]).values()
        extents, strides = leading_axes(self.accesses, parts, ROLES)
        by_role = dict(zip(ROLES, strides, strict=True))
        run = PACK if all(self._has_packs(role, by_role[role]) for role in MULTIPLIED if role in self.accesses) else 1
        kind = f"attention<{stored_type(self.dtype)}, {self.tile}, {self.chunk}, {held}, {run}, operands_of_head>"
        if "key_sums" in call:
            top.append(Do(f"{kind}::key_gradients key_sums"))

        member, count, body = (
            writer.counter(),
            writer.argument(together) if together > 1 else Number(1),
            list[Statement](),
        )
        top.append(For(member, 0, count, body))
        number, loops = heads * count + member, [Loop(extent, {}) for extent in extents]
        counters = writer.unravel(body, number * writer.argument(parts) + part, loops).values()
        matrices = (self._matrix(writer, role, by_role[role], counters) for role in ROLES)
        body.append(_initialization("const operands_of_head head", [self._form(writer, parts, number), *matrices]))
        call = call.format(tile="{1}", part="{2}", means="{3}", is_last="{4}")
        address = Address(writer.operand(means), ZERO) if means else ZERO
        body.append(Do(f"{kind}(head, shared, {{0}}).{call}", [group, tile, part, address, member.equals(count - 1)]))
        is_light = held == 1 and self.dtype != FLOAT64 and self.chunk * self.dtype.itemsize < TILE_ROW_BYTES
        writer.blocks_at_once = 2 if is_light and not means else 1  # the others would spill
        writer.headers, writer.preface = tile_headers(self.dtype, "attention.cuh"), self._declaration()
        scores_bytes = tile_bytes(widened(self.dtype), self.tile, self.tile)
        operand_tiles = 3 if self.dtype.itemsize == 2 else 2
        writer.shared_bytes = operand_tiles * tile_bytes(self.dtype, self.tile, self.chunk) + scores_bytes
        return writer.kernel(top)

    def _form(self, writer: GridWriter, parts: int, number: Expression) -> list[Expression]:
        """Return the members of `struct form`."""
        form = self.op.attributes["form"]
        band = band_of(self.op)
        sizes = map(
            writer.argument, (self.queries, self.keys, self.depth, self.width, *band, int(form.zero_for_nan), parts)
        )
        factors = (writer.literal(factor, FLOAT64) for factor in (form.scale, form.cap, form.dropout))
        return [*(Apply(COPY, (expression,), INT32) for expression in (*sizes, number)), *factors]

    def _matrix(
        self, writer: GridWriter, role: str, strides: Sequence[int], counters: Iterable[Expression]
    ) -> list[Expression]:
        """Return the members of `struct matrix`, for the head that the counters stand for."""
        if not (access := self.accesses.get(role)):
            return []
        offset: Expression = ZERO
        for counter, stride in zip(counters, strides, strict=True):
            offset += counter * writer.argument(stride)
        return [Address(writer.operand(access), offset), *map(writer.argument, access.strides[-2:])]

    def _has_packs(self, role: str, leading_strides: Sequence[int]) -> bool:
        access = self.accesses[role]
        others = [Loop(1, {access: stride}) for stride in (*leading_strides, access.strides[-2])]
        return self.workshop.has_packs(access, Loop(access.shape[-1], {access: access.strides[-1]}), others)

    def _declaration(self) -> str:
        types = {role: f"matrix<{stored_type(access.value.dtype)}>" for role, access in self.accesses.items()}
        members = "".join(f"    {types.get(role, 'absent')} {role.replace(' ', '_')};\n" for role in ROLES)
        form = self.op.attributes["form"]
        flags = f"IS_CAPPED = {int(bool(form.cap))}, ADDS_FILL = {int(form.adds_fill)}"
        return f"struct operands_of_head : form {{\n    static constexpr bool {flags};\n{members}}};"


def _initialization(declared: str, members: Sequence[Sequence[Expression]]) -> Do:
    braces = ", ".join("{{" + ", ".join("{}" for _ in member) + "}}" for member in members)
    return Do(declared + " = {{" + braces + "}}", [expression for member in members for expression in member])
