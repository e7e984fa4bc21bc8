"""dK and dV on Hopper, for groups of 128 and tiles of a multiple of 64.

A block of keys keeps both gradients in registers while the copy engine brings it the queries
that read it, 64 at a time. Two programs share a multiprocessor and fill each other's pauses. Heads
of 256 need a warpgroup for each gradient, and one such program fills the multiprocessor.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from dsv_train.kernels.hopper.primitives import (
    BOX,
    allocate_barriers,
    allocate_matrices,
    describe,
    fetch_rows,
    operand_layout,
    product_layout,
    start_dots,
    store_block,
    sync_warps,
)
from dsv_train.kernels.row_access import LOG2_E, block_for, view
from dsv_train.kernels.selection import Selection, count_runs
from dsv_train.kernels.settings import Setting
from dsv_train.kernels.transpose import find_readers

_LOG2_E = gl.constexpr(LOG2_E)
_STATS_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=1)


def key_grads(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    stats: Tensor,
    selection: Selection,
    dk: Tensor,
    dv: Tensor,
    setting: Setting,
) -> None:
    """As `key_major.key_grads`."""
    readers = find_readers(selection, count_runs(k.shape[2], selection.tile_size))
    grid = (len(readers.order) * selection.tile_size // BOX.value,)
    lists = (readers.groups, (readers.starts, readers.counts, readers.order), None)
    _launch(grid, (grad_out, q, k, v), stats, (dk, dv), lists, selection.tile_size, setting)


def mean_grads(
    grad_out: Tensor,
    q: Tensor,
    means: Tensor,
    stats: Tensor,
    bits: Tensor,
    parts: Tensor,
    setting: Setting,
) -> None:
    """The same for summaries, which every group reads but for those in its row of `bits`.

    parts: [splits, B, H, 2 T, 2 D]. Each gets the gradients from its share of the groups.
    """
    blocks = means.shape[:2].numel() * count_runs(means.shape[2], BOX.value)
    groups = torch.arange(stats.shape[2], dtype=torch.int32, device=q.device)
    inputs, grads = (grad_out, q, *means.chunk(2, 3)), parts.flatten(0, 1).chunk(2, 3)
    _launch((blocks, len(parts)), inputs, stats, grads, (groups, None, bits), BOX.value, setting)


def _launch(
    grid: tuple[int, ...],
    inputs: tuple[Tensor, ...],
    stats: Tensor,
    grads: tuple[Tensor, ...],
    lists: tuple[Tensor, tuple[Tensor, ...] | None, Tensor | None],
    tile_size: int,
    setting: Setting,
) -> None:
    _, heads, num_keys, head_size = inputs[2].shape
    _key_grads_kernel[grid](
        *map(describe, inputs),
        TensorDescriptor.from_tensor(stats.flatten(), [BOX.value], _STATS_LAYOUT),
        *map(view, grads),
        *lists,
        0 if lists[2] is None else lists[2].shape[1],
        heads,
        stats.shape[2],
        num_keys,
        TILE=tile_size,
        HEAD=head_size,
        BLOCK_HEAD=block_for(head_size),
        STAGES=setting.stages,
        num_warps=4,
        # The mean over a program's warps. The feeding ones hand theirs on to the others.
        maxnreg=128 if head_size <= 128 else None,
    )


@gluon.jit(do_not_specialize=["words", "heads", "num_groups", "num_keys"])
def _key_grads_kernel(
    grad_source: tma.tensor_descriptor,
    q_source: tma.tensor_descriptor,
    k_source: tma.tensor_descriptor,
    v_source: tma.tensor_descriptor,
    stats_source: tma.tensor_descriptor,
    dk_view: gl.tuple,
    dv_view: gl.tuple,
    groups_ptr: gl.tensor,
    readers: gl.tuple,
    bits_ptr: gl.tensor,
    words: gl.tensor,
    heads: gl.tensor,
    num_groups: gl.tensor,
    num_keys: gl.tensor,
    TILE: gl.constexpr,
    HEAD: gl.constexpr,
    BLOCK_HEAD: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    PARTS: gl.constexpr = TILE // BOX
    SPLIT: gl.constexpr = BLOCK_HEAD > 128
    num_tiles = gl.cdiv(num_keys, TILE)
    if bits_ptr is None:
        starts_ptr, counts_ptr, order_ptr = readers
        tile = gl.load(order_ptr + gl.program_id(0) // PARTS).to(gl.int32)
        begin, count = gl.load(starts_ptr + tile), gl.load(counts_ptr + tile)
    else:
        tile, each = gl.program_id(0), gl.cdiv(num_groups, gl.num_programs(1))
        begin = gl.program_id(1) * each
        count = gl.minimum(each, num_groups - begin)
    batch, head = tile // num_tiles // heads, tile // num_tiles % heads
    key = tile % num_tiles * TILE + gl.program_id(0) % PARTS * BOX
    first_row, steps, stored_batch = tile // num_tiles * num_groups, 2 * count, batch
    groups_ptr += begin
    if bits_ptr is not None:
        bits_ptr += (first_row + begin).to(gl.int64) * words + key // 32
        stored_batch += gl.program_id(1) * (gl.num_programs(0) // num_tiles // heads)

    own = allocate_matrices(k_source, 2, BOX, BLOCK_HEAD)
    own_filled = allocate_barriers(1, 1).index(0)
    # Step n has its queries and lse in slot 2 * (n % STAGES), and the output's gradient and its
    # product with the output in the next.
    memory = allocate_matrices(q_source, 2 * STAGES, BOX, BLOCK_HEAD)
    stats = gl.allocate_shared_memory(gl.float32, [2 * STAGES, BOX], stats_source.layout)
    filled, freed = allocate_barriers(STAGES, 1), allocate_barriers(STAGES, 2 if SPLIT else 1)
    fence_async_shared()
    sync_warps()
    mbarrier.expect(own_filled, 4 * BOX * BLOCK_HEAD)
    fetch_rows(k_source, batch, head, key, own, 0, 0, own_filled)
    fetch_rows(v_source, batch, head, key, own, 1, 0, own_filled)

    ring = (memory, stats, filled, freed)
    feed = (q_source, grad_source, stats_source, ring, groups_ptr, steps, batch, head, first_row)
    work = (own[1], own_filled, steps, words, (stored_batch, head, key, num_keys))
    if SPLIT:
        gl.warp_specialize(
            [
                (_accumulate, (dk_view, gl.constexpr(None), ring, work, bits_ptr, HEAD)),
                (_accumulate, (gl.constexpr(None), dv_view, ring, work, bits_ptr, HEAD)),
                (_feed, feed),
            ],
            worker_num_warps=[4, 1],
            worker_num_regs=[240, 24],
        )
    else:
        gl.warp_specialize(
            [(_accumulate, (dk_view, dv_view, ring, work, bits_ptr, HEAD)), (_feed, feed)],
            worker_num_warps=[1],
            worker_num_regs=[24],
        )


@gluon.jit
def _feed(
    q_source: tma.tensor_descriptor,
    grad_source: tma.tensor_descriptor,
    stats_source: tma.tensor_descriptor,
    ring: gl.tuple,
    groups_ptr: gl.tensor,
    steps: gl.tensor,
    batch: gl.tensor,
    head: gl.tensor,
    first_row: gl.tensor,
) -> None:
    """Copy half a group's queries, output gradients and statistics at each step."""
    memory, stats, filled, freed = ring
    STAGES: gl.constexpr = filled.shape[0]
    BLOCK_HEAD: gl.constexpr = memory[1].shape[2]
    for step in range(steps):
        group, half, stage = gl.load(groups_ptr + step // 2), step % 2, step % STAGES
        mbarrier.wait(freed.index(stage), (step // STAGES + 1) & 1)
        arrived = filled.index(stage)
        mbarrier.expect(arrived, 2 * BOX * (2 * BLOCK_HEAD + 4))
        for side in gl.static_range(2):
            source, slot = grad_source if side else q_source, 2 * stage + side
            fetch_rows(source, batch, head, (2 * group + half) * BOX, memory, slot, 0, arrived)
            start = (4 * (first_row + group) + 2 * side + half) * BOX
            tma.async_copy_global_to_shared(stats_source, [start], arrived, stats.index(slot))


@gluon.jit
def _accumulate(
    dk_view: gl.tuple,
    dv_view: gl.tuple,
    ring: gl.tuple,
    work: gl.tuple,
    bits_ptr: gl.tensor,
    HEAD: gl.constexpr,
) -> None:
    """Work out the gradients whose views are not None. Scores are [keys, queries] here."""
    memory, stats, filled, freed = ring
    own, own_filled, steps, words, place = work
    STAGES: gl.constexpr = filled.shape[0]
    BLOCK_HEAD: gl.constexpr = own.shape[2]
    SCORES: gl.constexpr = product_layout(BOX)
    OPERAND: gl.constexpr = operand_layout(BLOCK_HEAD)
    LOG2_SCALE: gl.constexpr = HEAD**-0.5 * _LOG2_E
    mbarrier.wait(own_filled, 0)
    k, v = own.index(0), own.index(1)

    blank = gl.zeros([BOX, BOX], gl.float32, SCORES)
    dk = gl.zeros([BOX, BLOCK_HEAD], gl.float32, product_layout(BLOCK_HEAD))
    dv = gl.zeros([BOX, BLOCK_HEAD], gl.float32, product_layout(BLOCK_HEAD))
    # Queries past the end arrive as zeros and add nothing. Keys past the end are never stored.
    for step in range(steps):
        stage = step % STAGES
        if bits_ptr is not None:
            rows = gl.arange(0, BOX, gl.SliceLayout(1, SCORES))
            selected = gl.load(bits_ptr + step // 2 * words + rows // 32) >> (rows % 32) & 1
        mbarrier.wait(filled.index(stage), (step // STAGES) & 1)
        q, grad = memory[1].index(2 * stage), memory[1].index(2 * stage + 1)
        pending_scores = start_dots(k, q, blank)
        if dk_view is not None:
            pending_grads = start_dots(v, grad, blank)
        lse = stats.index(2 * stage).load(gl.SliceLayout(0, SCORES))
        scores = warpgroup_mma_wait(0 if dk_view is None else 1, deps=[pending_scores])
        if bits_ptr is not None:
            scores = gl.where(selected[:, None] != 0, -float("inf"), scores)
        weights = gl.exp2(scores * LOG2_SCALE - lse[None, :])
        if dk_view is not None:
            delta = stats.index(2 * stage + 1).load(gl.SliceLayout(0, SCORES))
            # This wait is long over. Its branch stops the assembler from moving the next one
            # above the exponentials.
            mbarrier.wait(own_filled, 0)
            d_weights = warpgroup_mma_wait(0, deps=[pending_grads])
        if dv_view is not None:
            dv_operand = gl.convert_layout(weights.to(k.dtype), OPERAND)
            pending_dv = warpgroup_mma(dv_operand, grad, dv, is_async=True)
        if dk_view is not None:
            d_scores = weights * (d_weights - delta[None, :])
            dk_operand = gl.convert_layout(d_scores.to(k.dtype), OPERAND)
            pending_dk = warpgroup_mma(dk_operand, q, dk, is_async=True)
            dk, _ = warpgroup_mma_wait(0, deps=[pending_dk, dk_operand])
        if dv_view is not None:
            dv, _ = warpgroup_mma_wait(0, deps=[pending_dv, dv_operand])
        sync_warps()  # One thread arrives for the whole warpgroup.
        mbarrier.arrive(freed.index(stage))
    if dk_view is not None:
        store_block(dk_view, place, dk * HEAD**-0.5, HEAD)
    if dv_view is not None:
        store_block(dv_view, place, dv, HEAD)
