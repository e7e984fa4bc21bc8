"""What the Hopper kernels share: layouts, copy-engine descriptors and direct loads and stores.

These kernels are written in Gluon, Triton's lower-level language, in which a kernel places its
own barriers and lets matrix products run while it does other work.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

# The copy engine moves boxes of this many tokens and channels: 128 bytes a row, its widest swizzle.
BOX = gl.constexpr(64)
_BOX_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4)

# Waits for the warps of one partition. Triton renamed it after 3.6.
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier


def describe(x: Tensor) -> TensorDescriptor:
    """Lets the copy engine read boxes of `x` [B, H, S, D]. Outside `x` it reads zeros."""
    return TensorDescriptor.from_tensor(x, [1, 1, BOX.value, BOX.value], _BOX_LAYOUT)


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def operand_layout(columns: int) -> gl.DotOperandLayout:
    """A left operand, held in registers, of a product with this many columns."""
    return gl.DotOperandLayout(0, product_layout(columns), 2)


@gluon.constexpr_function
def matrix_layout() -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)


@gluon.jit
def allocate_barriers(NUMBER: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [NUMBER, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(NUMBER):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def allocate_matrices(
    source: tma.tensor_descriptor, NUMBER: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr
) -> tuple:
    """Shared memory, as boxes for `fetch_rows` and as the matrices that those make up."""
    BOXES: gl.constexpr = NUMBER * (ROWS // BOX) * (COLUMNS // BOX)
    boxes = gl.allocate_shared_memory(source.dtype, [BOXES, 1, 1, BOX, BOX], source.layout)
    return boxes, boxes._reinterpret(source.dtype, [NUMBER, ROWS, COLUMNS], matrix_layout())


@gluon.jit
def fetch_rows(
    source: tma.tensor_descriptor,
    batch: gl.tensor,
    head: gl.tensor,
    token: gl.tensor,
    memory: gl.tuple,
    slot: gl.tensor,
    PART: gl.constexpr,
    arrived: gl.shared_memory_descriptor,
    COLUMN: gl.constexpr = 0,
) -> None:
    """Start copying BOX tokens, from COLUMN on, into rows PART * BOX onward of matrix `slot`."""
    boxes, matrices = memory
    DOWN: gl.constexpr = matrices.shape[1] // BOX
    ACROSS: gl.constexpr = matrices.shape[2] // BOX
    # A swizzled matrix lies in memory as strips of BOX columns.
    for strip in gl.static_range(ACROSS):
        box = boxes.index((slot * ACROSS + strip) * DOWN + PART)
        corner = [batch, head, token, COLUMN + strip * BOX]
        tma.async_copy_global_to_shared(source, corner, arrived, box)


@gluon.jit
def start_dots(a: gl.tensor, b: gl.shared_memory_descriptor, blank: gl.tensor) -> gl.base_value:
    """Start a @ b.T, which comes in the layout of `blank`. Wait for it with warpgroup_mma_wait."""
    return warpgroup_mma(a, b.permute((1, 0)), blank, use_acc=False, is_async=True)


@gluon.jit
def row_dots(a: gl.tensor, b: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Of each row of `a` with the same row of `b`, in float32."""
    products = a.to(gl.float32) * gl.convert_layout(b, a.type.layout).to(gl.float32)
    return gl.convert_layout(gl.sum(products, 1), LAYOUT)


@gluon.jit
def scale_rows(x: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return (x * gl.convert_layout(factors, gl.SliceLayout(1, x.type.layout))[:, None]).to(x.dtype)


@gluon.jit
def _pointers(
    x: gl.tuple,
    place: gl.tuple,
    HEAD: gl.constexpr,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> tuple:
    batch, head, first, length = place
    tokens = first + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
    base = x[0] + batch.to(gl.int64) * x[1] + head.to(gl.int64) * x[2]
    return base + tokens.to(gl.int64) * x[3] + columns, (tokens < length) & (columns < HEAD)


@gluon.jit
def load_block(
    x: gl.tuple, place: gl.tuple, HEAD: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    """BOX tokens of the view `x`, at place = (batch, head, first token, length)."""
    pointers, inside = _pointers(x, place, HEAD, BOX, COLUMNS, LAYOUT)
    return gl.load(pointers, mask=inside, other=0.0)


@gluon.jit
def store_block(x: gl.tuple, place: gl.tuple, values: gl.tensor, HEAD: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = values.type.layout
    pointers, inside = _pointers(x, place, HEAD, values.shape[0], values.shape[1], LAYOUT)
    gl.store(pointers, values.to(pointers.dtype.element_ty), mask=inside)
