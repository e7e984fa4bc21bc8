"""The output and dQ on Hopper, for groups of 128 and tiles of a multiple of 64.

One warp feeds the group's tiles through a ring of shared memory. Two warpgroups take 64 queries
each, so that one's softmax runs beside the other's matrix products. The summaries of the
skipped tiles follow through the same ring.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from dsv_train.kernels.hopper.output import attend
from dsv_train.kernels.hopper.primitives import (
    BOX,
    allocate_barriers,
    allocate_matrices,
    describe,
    fetch_rows,
)
from dsv_train.kernels.hopper.query_grad import differentiate
from dsv_train.kernels.row_access import block_for, view
from dsv_train.kernels.selection import Selection
from dsv_train.kernels.settings import Setting
from dsv_train.kernels.summarised_attention import Skipped
from dsv_train.kernels.summarising.skipped_terms import bits_of, count_summaries

# The skipped tiles, the bitmap of the others, and the tensors that their pass reads or fills.
SummaryPass = tuple[Skipped, Tensor, tuple[Tensor, ...]]


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    selection: Selection,
    out: Tensor,
    lse: Tensor,
    setting: Setting,
    summary_pass: SummaryPass | None = None,
) -> None:
    """As `query_major.forward`."""
    _launch(False, (view(q), view(out), lse), q, k, v, selection, setting, summary_pass)


def query_grad(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    selection: Selection,
    dq: Tensor,
    stats: Tensor,
    setting: Setting,
    summary_pass: SummaryPass | None = None,
) -> None:
    """As `query_major.query_grad`."""
    tensors = (*map(view, (grad_out, q, out, dq)), lse, stats)
    _launch(True, tensors, q, k, v, selection, setting, summary_pass)


def _launch(
    backward: bool,
    tensors: tuple[object, ...],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    selection: Selection,
    setting: Setting,
    summary_pass: SummaryPass | None,
) -> None:
    _, heads, num_queries, head_size = q.shape
    for_summaries: tuple[object, ...] = (None, None, None, None, None, 0)
    if summary_pass is not None:
        skipped, bits, per_query = summary_pass
        sources = describe(skipped.summaries.means), describe(skipped.summaries.moments)
        for_summaries = (*sources, bits, skipped.knees, per_query, skipped.summaries.num_keys)
    _query_major_kernel[(selection.counts.numel(),)](
        tensors,
        describe(k),
        describe(v),
        *for_summaries,
        selection.tiles,
        selection.counts,
        selection.ends,
        selection.longest_first(),
        heads,
        num_queries,
        k.shape[2],
        selection.tiles.shape[-1],
        BACKWARD=backward,
        TILE=selection.tile_size,
        HEAD=head_size,
        BLOCK_HEAD=block_for(head_size),
        BLOCK_KEYS=setting.keys,
        STAGES=setting.stages,
        num_warps=4,
    )


@gluon.jit(do_not_specialize=["clip_keys", "heads", "num_queries", "num_keys", "width"])
def _query_major_kernel(
    tensors: gl.tuple,
    k_source: tma.tensor_descriptor,
    v_source: tma.tensor_descriptor,
    means_source: tma.tensor_descriptor,
    moments_source: tma.tensor_descriptor,
    bits_ptr: gl.tensor,
    knees_ptr: gl.tensor,
    per_query: gl.tuple,
    clip_keys: gl.tensor,
    tiles_ptr: gl.tensor,
    counts_ptr: gl.tensor,
    ends_ptr: gl.tensor,
    order_ptr: gl.tensor,
    heads: gl.tensor,
    num_queries: gl.tensor,
    num_keys: gl.tensor,
    width: gl.tensor,
    BACKWARD: gl.constexpr,
    TILE: gl.constexpr,
    HEAD: gl.constexpr,
    BLOCK_HEAD: gl.constexpr,
    BLOCK_KEYS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    row = gl.load(order_ptr + gl.program_id(0)).to(gl.int32)
    num_groups = gl.cdiv(num_queries, 2 * BOX)
    batch, head = row // num_groups // heads, row // num_groups % heads
    tiles_ptr += row.to(gl.int64) * width
    count = gl.load(counts_ptr + row)
    if ends_ptr is not None:
        num_keys = gl.load(ends_ptr + batch)
    # Tiles ascend, so only the last can be partial.
    kept = (count - 1) * TILE + gl.minimum(TILE, num_keys - gl.load(tiles_ptr + count - 1) * TILE)

    # Step n has its keys in slot 2 * (n % STAGES) and its values in the next.
    memory = allocate_matrices(k_source, 2 * STAGES, BLOCK_KEYS, BLOCK_HEAD)
    filled, freed = allocate_barriers(2 * STAGES, 1), allocate_barriers(2 * STAGES, 2)
    ring = (memory[1], filled, freed)
    work = (row, batch, head, heads, row % num_groups * 2 * BOX, num_queries, kept)
    feed = (k_source, v_source, memory, ring, tiles_ptr, work, num_keys)
    if bits_ptr is None:
        summaries: gl.constexpr = None
        more: gl.constexpr = None
    else:
        # A pass needs one moment at its start and the other at its end, so they share a buffer.
        moment = allocate_matrices(k_source, 1, BLOCK_HEAD, BLOCK_HEAD)
        buffer = (moment[1], allocate_barriers(1, 1), allocate_barriers(1, 2))
        row_bits = bits_of(bits_ptr, row, count_summaries(clip_keys, TILE))
        summaries = (buffer, row_bits, gl.load(knees_ptr + head), clip_keys, per_query)
        more = (means_source, moments_source, moment, buffer, clip_keys)
    fence_async_shared()
    FIRST: gl.constexpr = 0
    SECOND: gl.constexpr = 1
    gl.warp_specialize(
        [
            (
                differentiate if BACKWARD else attend,
                (tensors, ring, work, summaries, FIRST, TILE, HEAD),
            ),
            (
                differentiate if BACKWARD else attend,
                (tensors, ring, work, summaries, SECOND, TILE, HEAD),
            ),
            (_feed, (feed, more, BACKWARD, TILE, HEAD)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


@gluon.jit
def _feed(
    feed: gl.tuple, more: gl.tuple, BACKWARD: gl.constexpr, TILE: gl.constexpr, HEAD: gl.constexpr
) -> None:
    """Copy the kept keys and values, then the summaries.

    The former go last block first, so that only step 0 has padding.
    """
    k_source, v_source, memory, ring, tiles_ptr, work, num_keys = feed
    _, batch, head, _, _, _, kept = work
    BLOCK_KEYS: gl.constexpr = ring[0].shape[1]
    steps = gl.cdiv(kept, BLOCK_KEYS)
    if more is not None:
        _feed_moment(more, batch, head, 0, HEAD if BACKWARD else 0)
    for step in range(steps):
        for side in gl.static_range(2):
            slot, filled = _claim(ring, step, side)
            for part in gl.static_range(BLOCK_KEYS // BOX):
                start = (steps - 1 - step) * BLOCK_KEYS + part * BOX
                tile = gl.load(tiles_ptr + start // TILE, mask=start < kept, other=0)
                token = gl.where(start < kept, tile * TILE + start % TILE, num_keys)
                source = v_source if side else k_source
                fetch_rows(source, batch, head, token, memory, slot, part, filled)
    if more is not None:
        for index in range(gl.cdiv(count_summaries(more[4], TILE), BLOCK_KEYS)):
            for side in gl.static_range(2):
                slot, filled = _claim(ring, steps + index, side)
                for part in gl.static_range(BLOCK_KEYS // BOX):
                    start = index * BLOCK_KEYS + part * BOX
                    fetch_rows(more[0], batch, head, start, memory, slot, part, filled, side * HEAD)
        _feed_moment(more, batch, head, 1, 0 if BACKWARD else HEAD)


@gluon.jit
def _claim(ring: gl.tuple, step: gl.tensor, SIDE: gl.constexpr) -> tuple:
    """Wait until a step's slot is free. Returns it, and the barrier that expects its bytes."""
    matrices, filled, freed = ring
    STAGES: gl.constexpr = matrices.shape[0] // 2
    slot = step % STAGES * 2 + SIDE
    mbarrier.wait(freed.index(slot), (step // STAGES + 1) & 1)
    mbarrier.expect(filled.index(slot), 2 * matrices.shape[1] * matrices.shape[2])
    return slot, filled.index(slot)


@gluon.jit
def _feed_moment(
    more: gl.tuple, batch: gl.tensor, head: gl.tensor, TURN: gl.constexpr, COLUMN: gl.constexpr
) -> None:
    _, source, memory, buffer, _ = more
    matrices, filled, freed = buffer
    mbarrier.wait(freed.index(0), 1 - TURN)
    mbarrier.expect(filled.index(0), 2 * matrices.shape[1] * matrices.shape[2])
    for part in gl.static_range(matrices.shape[1] // BOX):
        fetch_rows(source, batch, head, part * BOX, memory, 0, part, filled.index(0), COLUMN)
