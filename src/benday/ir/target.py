"""All that the passes know about the machine that a plan is for."""

import math
from dataclasses import dataclass

from benday.ir.types import DType


@dataclass(frozen=True)
class Target:
    """The numbers by which passes choose among equal ways to compute on one kind of machine.

    Some change how sums round, so none follows a thread count.
    """

    #: Of every buffer, in bytes.
    alignment: int
    #: The types that it has a matrix product for. Other products become a fused sum.
    product_types: tuple[DType, ...]
    #: The composites that it has a kernel for, which are therefore not decomposed.
    fused_ops: tuple[str, ...]

    #: The largest kernel that fusion makes.
    most_fused_nodes: int
    most_fused_operands: int

    #: A sum with few results is cut into chunks of so many elements, which can be summed side by side.
    sum_chunk_elements: int
    most_sum_chunks: int
    #: How many results are few, where they lie side by side in memory and where they do not.
    few_sum_columns: int
    few_sum_rows: int

    #: A shorter row is still in cache for a second pass over it.
    long_row: int
    #: How many of a product's multiplications take as long as moving one element through memory.
    multiplies_per_element_moved: int
    #: Attention's kernel keeps a head's keys and values at hand. Wider ones are worth that only under many queries.
    widest_head: int
    #: With fewer queries, the scores are smaller than the keys, and plain ops can make each gradient when it is needed.
    fewest_attention_queries: int

    #: An output head with fewer logits is left whole. A larger one runs in chunks of about so many logits and rows.
    fewest_head_logits: int
    head_chunk_logits: int
    fewest_head_chunk_rows: int
    most_head_chunk_rows: int

    #: Below these, Winograd's transforms of the tiles, or of the filters, cost more than its products save.
    fewest_winograd_channels: float
    fewest_winograd_tiles: int
    shortest_winograd_side: int

    #: Whether a product of a few rows, or of one, has a kernel that reads the other operand once and packs nothing.
    has_gemv: bool = False
    #: Whether products with a quantized matrix round their other operand to int8. Only generation may.
    rounds_activations: bool = False
    #: If set, it has a kernel for attention to a KV cache whose keys lie in panels of so many slots.
    key_panel: int = 0
    #: A product with a small result is summed in parts at least so deep, which together have at most so many elements.
    shortest_product_part: float = math.inf
    most_product_part_elements: int = 0
    #: If set, a head that does not train takes chunks of so many rows through slices of its classes. A slice has about
    #: so many logits at most, and so many weights.
    frozen_head_chunk_rows: int = 0
    head_slice_logits: int = 0
    head_slice_weights: int = 0
    #: Products that are at most so deep, as an adapter's is, can share the kernel of a deeper one of their shape.
    deepest_side_product: int = 0
    joins_only_shallow_products: bool = False
    #: Adapters that read one input are joined if they are at most so wide together.
    widest_joined_adapters: int = 0
    #: A convolution's groups are joined until they have so many output channels.
    narrowest_group: int = 1
    #: Its products pack an operand into panels. If set, a loop packs a fixed one beforehand, unless the other
    #: operand has more than so many rows, which make up for packing it each time.
    most_rows_for_panels: int = 0
    #: Whether its products can read a matrix that is stored in quantized blocks.
    decodes_blocks: bool = False
    #: Whether its products can take groups of rows whose sizes are known only when they run, as experts have.
    has_grouped_products: bool = False
    #: An op that reads more bytes of frozen weights is cut into ops that each read about `weight_slice_bytes`.
    largest_unsliced_weight: float = math.inf
    #: If set, it can stream mapped weights, in windows of about so many bytes.
    weight_slice_bytes: int = 0
    #: Whether the fused kernels of `fused_ops` can write a result over an operand.
    fused_ops_work_in_place: bool = True
    #: A product of plain matrices goes unfused to a library if its result has one of these types, and it has so many
    #: multiplications and no shorter side.
    library_types: tuple[DType, ...] = ()
    fewest_library_multiplies: float = math.inf
    shortest_library_side: int = 1
    #: The library is fastest where a matrix's sides are multiples of this, so an output head is padded to one.
    library_side_multiple: int = 1
    #: Whether the library can add its product to another matrix.
    library_adds: bool = False
    #: Whether mixed precision makes a 16-bit copy of a float32 operand, which all its products share.
    rounds_operands_once: bool = False
    #: Whether the kernel of attention's gradient reads the forward pass's result and softmax statistics.
    attention_keeps_statistics: bool = False
    #: Whether the backward pass computes an activation function again where it reads that function's input anyway.
    recomputes_activations: bool = False
    #: In a graph with so many kernels, those that do not depend on each other share launches.
    fewest_kernels_to_join: float = math.inf
