"""Describes the gated delta rule, or its gradient, to native/delta_rule.h."""

from benday.backends.codegen.c_source import stored_type
from benday.backends.commands import Launch
from benday.backends.cpu.cores import core_for
from benday.backends.cpu.headers import DELTA_RULE
from benday.backends.cpu.product import LOW_PRECISION_FORMATS, TILE_COLUMNS, TILE_ROWS
from benday.backends.cpu.tuning import Tuning
from benday.base.sizes import ceil_divide, round_up
from benday.ir.access import Access
from benday.ir.types import FLOAT32
from benday.ops.layers.delta_rule import CHUNK
from benday.planning.schedule import Entry

INPUTS = ("queries", "keys", "values", "log decays", "betas")
GRADIENTS = tuple(f"by {role}" for role in INPUTS)
#: In the order of the header's enumeration.
ROLES = (*INPUTS, "first state", "gradient", "result", "last state", *GRADIENTS)


def delta_rule_launch(entry: Entry, tuning: Tuning) -> Launch:
    """Return the launch, which has a task for each head of each row."""
    node, operands = entry.nodes[0], [*entry.reads, *entry.writes]
    assert node.op.output.dtype == FLOAT32
    is_gradient = node.op.type == "GatedDeltaRuleGrad"
    if is_gradient:
        roles = (*INPUTS, "gradient", *GRADIENTS)
    else:
        roles = (*INPUTS, "first state", "result", "last state") if len(entry.writes) > 1 else (*INPUTS, "result")
    accesses = {role: operand.physical for role, operand in zip(roles, operands, strict=True)}
    (batch, length, heads, width), depth = accesses["values"].shape, accesses["keys"].shape[-1]
    arguments = [length, heads, depth, width]
    for role in ROLES:
        arguments += [roles.index(role), *_layout(role, accesses[role], heads)] if role in roles else [-1, *[0] * 6]
    core = f"worker->core_{stored_type(core_for(node, tuning, suits_int16=False))}"
    routines = f"(struct core_f32){{.pack = {core}->pack, .multiply = {core}->multiply}}"
    source = f"    {DELTA_RULE}(operands, (const void *)arguments, task, worker->scratch,\n        {routines});\n"
    scratch_bytes = _scratch_floats(length, depth, width, is_gradient) * FLOAT32.itemsize
    return Launch(f"{source}    return 0;\n", operands, arguments, batch * heads, scratch_bytes)


def _layout(role: str, access: Access, heads: int) -> list[int]:
    """Return an operand's format, how many heads share each of its own, and its four strides."""
    if role not in ("first state", "last state"):
        access = access.select([0, 2, 1, *range(3, len(access.shape))])
    strides = [*access.broadcast(access.shape).strides, 0][:4]
    return [LOW_PRECISION_FORMATS.get(access.value.dtype, 0), heads // access.shape[1], *strides]


def _scratch_floats(length: int, depth: int, width: int, is_gradient: bool) -> int:
    """Return the size of the tiles that the kernel takes with `new_tile`."""

    def tile(rows: int, columns: int) -> int:
        return round_up(rows, TILE_ROWS) * (round_up(columns, TILE_COLUMNS) + TILE_COLUMNS // 2)

    side = max(depth, width, CHUNK)
    one_of_each = tile(CHUNK, depth) + tile(CHUNK, width) + tile(CHUNK, CHUNK)
    shared = 2 * tile(side, side) + 3 * one_of_each + tile(CHUNK, CHUNK) + tile(depth, width)
    return shared + (2 * one_of_each + ceil_divide(length, CHUNK) * tile(depth, width) if is_gradient else 0)
