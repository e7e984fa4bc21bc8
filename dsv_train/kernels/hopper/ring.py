"""How a warpgroup of the query-major kernel reads what the feeding warp has copied."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma

from dsv_train.kernels.hopper.primitives import operand_layout, product_layout, sync_warps
from dsv_train.kernels.summarising.skipped_terms import count_whole, length_bias


@gluon.jit
def take(ring: gl.tuple, step: gl.tensor, SIDE: gl.constexpr) -> gl.shared_memory_descriptor:
    """Wait for a step's keys (side 0) or values (side 1)."""
    matrices, filled, _ = ring
    STAGES: gl.constexpr = matrices.shape[0] // 2
    slot = step % STAGES * 2 + SIDE
    mbarrier.wait(filled.index(slot), (step // STAGES) & 1)
    return matrices.index(slot)


@gluon.jit
def free(ring: gl.tuple, step: gl.tensor, SIDE: gl.constexpr) -> None:
    matrices, _, freed = ring
    STAGES: gl.constexpr = matrices.shape[0] // 2
    sync_warps()  # One thread arrives for the whole warpgroup.
    mbarrier.arrive(freed.index(step % STAGES * 2 + SIDE))


@gluon.jit
def take_moment(buffer: gl.tuple, TURN: gl.constexpr) -> gl.shared_memory_descriptor:
    mbarrier.wait(buffer[1].index(0), TURN)
    return buffer[0].index(0)


@gluon.jit
def free_moment(buffer: gl.tuple) -> None:
    sync_warps()
    mbarrier.arrive(buffer[2].index(0))


@gluon.jit
def times_moment(x: gl.tensor, moment: gl.shared_memory_descriptor) -> gl.tensor:
    SIZE: gl.constexpr = x.shape[1]
    blank = gl.zeros(x.shape, gl.float32, product_layout(SIZE))
    return warpgroup_mma(gl.convert_layout(x, operand_layout(SIZE)), moment, blank, use_acc=False)


@gluon.jit
def load_words(block: gl.tuple, BLOCK: gl.constexpr) -> gl.tensor:
    """For each summary of a block, its word of the bitmap. Loads only scalars."""
    bits_ptr, index, _ = block
    columns = gl.arange(0, BLOCK, gl.SliceLayout(0, product_layout(BLOCK)))
    words = columns * 0
    for part in gl.static_range(BLOCK // 32):
        word = gl.load(bits_ptr + index * (BLOCK // 32) + part)
        words = gl.where(columns // 32 == part, word, words)
    return words


@gluon.jit
def mask_summaries(
    logits: gl.tensor, words: gl.tensor, block: gl.tuple, TILE: gl.constexpr, UNIT: gl.constexpr
) -> gl.tensor:
    """Hide the selected tiles and the padding, and weigh a partial tile by its length.

    block: the group's row of the bitmap, the block's number, and the keys in the clip.
    UNIT: what a doubling of its weight adds to a logit.
    """
    _, index, clip_keys = block
    BLOCK: gl.constexpr = logits.shape[1]
    columns = gl.arange(0, BLOCK, words.type.layout)
    if (index + 1) * BLOCK > count_whole(clip_keys, TILE):
        logits += length_bias(index * BLOCK + columns, clip_keys, TILE)[None, :] * UNIT
    # Bits 1 and 2 of a column are the same for all of a thread's, so it shifts each word once.
    selected = (words >> (columns & 6)) & (1 << (columns & 25))
    return gl.where(selected[None, :] != 0, -float("inf"), logits)
