"""dK and dV on Hopper, for groups of 128 and tiles of a multiple of 64.

A block of keys keeps both gradients in registers while the copy engine brings it the queries
that read it. Two programs share a multiprocessor and fill each other's pauses.
"""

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

from dsv_train.kernels.blocks import LOG2_E, block_for, view
from dsv_train.kernels.hopper import (
    BOX,
    allocate_barriers,
    allocate_matrices,
    describe,
    fetch_rows,
    operand_layout,
    product_layout,
    store_block,
    sync_warps,
)
from dsv_train.kernels.selection import Selection, count_runs
from dsv_train.kernels.settings import Setting
from dsv_train.kernels.transpose import find_readers

_LOG2_E = gl.constexpr(LOG2_E)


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
    _, heads, num_keys, head_size = k.shape
    readers = find_readers(selection, count_runs(num_keys, selection.tile_size))
    plain = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=1)
    _key_grads_kernel[(len(readers.order) * selection.tile_size // setting.keys,)](
        *map(describe, (grad_out, q, k, v)),
        TensorDescriptor.from_tensor(stats.flatten(), [BOX.value], plain),
        view(dk),
        view(dv),
        readers.groups,
        readers.starts,
        readers.counts,
        readers.order,
        heads,
        selection.counts.shape[-1],
        num_keys,
        TILE=selection.tile_size,
        HEAD=head_size,
        BLOCK_HEAD=block_for(head_size),
        BLOCK_KEYS=setting.keys,
        STAGES=setting.stages,
        VARIANT=setting.variant,
        num_warps=setting.keys // 16,
        maxnreg=128 if setting.variant & 16 and setting.keys == 64 else None,
    )


@gluon.jit
def _fetch_step(
    sources: gl.tuple,
    ring: gl.tuple,
    place: gl.tuple,
    group: gl.tensor,
    step: gl.tensor,
    steps: gl.tensor,
) -> None:
    """Start copying half a group's queries, output gradients and statistics."""
    q_source, grad_source, stats_source = sources
    memory, stats, filled = ring
    batch, head, first_row = place
    stage, wanted = step % filled.shape[0], step < steps
    arrived = filled.index(stage)
    mbarrier.expect(arrived, 2 * BOX * (2 * memory[1].shape[2] + 4), wanted)
    token = (2 * group + step % 2) * BOX
    fetch_rows(q_source, batch, head, token, memory, 2 * stage, 0, arrived, wanted)
    fetch_rows(grad_source, batch, head, token, memory, 2 * stage + 1, 0, arrived, wanted)
    for side in gl.static_range(2):
        start = (4 * (first_row + group) + 2 * side + step % 2) * BOX
        into = stats.index(2 * stage + side)
        tma.async_copy_global_to_shared(stats_source, [start], arrived, into, wanted)


@gluon.jit(do_not_specialize=["heads", "num_groups", "num_keys"])
def _key_grads_kernel(
    grad_source: tma.tensor_descriptor,
    q_source: tma.tensor_descriptor,
    k_source: tma.tensor_descriptor,
    v_source: tma.tensor_descriptor,
    stats_source: tma.tensor_descriptor,
    dk_view: gl.tuple,
    dv_view: gl.tuple,
    groups_ptr: gl.tensor,
    starts_ptr: gl.tensor,
    counts_ptr: gl.tensor,
    order_ptr: gl.tensor,
    heads: gl.tensor,
    num_groups: gl.tensor,
    num_keys: gl.tensor,
    TILE: gl.constexpr,
    HEAD: gl.constexpr,
    BLOCK_HEAD: gl.constexpr,
    BLOCK_KEYS: gl.constexpr,
    STAGES: gl.constexpr,
    VARIANT: gl.constexpr,
) -> None:
    PARTS: gl.constexpr = TILE // BLOCK_KEYS
    tile = gl.load(order_ptr + gl.program_id(0) // PARTS).to(gl.int32)
    num_tiles = gl.cdiv(num_keys, TILE)
    batch, head = tile // num_tiles // heads, tile // num_tiles % heads
    key = tile % num_tiles * TILE + gl.program_id(0) % PARTS * BLOCK_KEYS
    groups_ptr += gl.load(starts_ptr + tile)
    steps = 2 * gl.load(counts_ptr + tile)

    own = allocate_matrices(k_source, 2, BLOCK_KEYS, BLOCK_HEAD)
    memory = allocate_matrices(q_source, 2 * STAGES, BOX, BLOCK_HEAD)
    stats = gl.allocate_shared_memory(gl.float32, [2 * STAGES, BOX], stats_source.layout)
    own_filled, filled = allocate_barriers(1, 1).index(0), allocate_barriers(STAGES, 1)
    freed = allocate_barriers(STAGES, 1)
    fence_async_shared()
    sync_warps()
    mbarrier.expect(own_filled, 4 * BLOCK_KEYS * BLOCK_HEAD)
    for part in gl.static_range(BLOCK_KEYS // BOX):
        fetch_rows(k_source, batch, head, key + part * BOX, own, 0, part, own_filled)
        fetch_rows(v_source, batch, head, key + part * BOX, own, 1, part, own_filled)
    sources, ring = (q_source, grad_source, stats_source), (memory, stats, filled)
    place = (batch, head, tile // num_tiles * num_groups)
    feed = (sources, ring, place, groups_ptr, steps, freed)
    target = (dk_view, dv_view, (batch, head, key, num_keys))
    if VARIANT & 16:
        gl.warp_specialize(
            [(_accumulate, (own[1], own_filled, feed, target, HEAD, VARIANT)), (_feed, (feed,))],
            [1],
            [24],
        )
    else:
        for early in gl.static_range(STAGES - 1 if VARIANT & 8 else STAGES):
            early_group = gl.load(groups_ptr + early // 2, mask=early < steps, other=0)
            _fetch_step(sources, ring, place, early_group, early, steps)
        _accumulate(own[1], own_filled, feed, target, HEAD, VARIANT)


@gluon.jit
def _feed(feed: gl.tuple) -> None:
    sources, ring, place, groups_ptr, steps, freed = feed
    STAGES: gl.constexpr = freed.shape[0]
    for step in range(steps):
        group = gl.load(groups_ptr + step // 2)
        mbarrier.wait(freed.index(step % STAGES), (step // STAGES + 1) & 1)
        _fetch_step(sources, ring, place, group, step, steps)


@gluon.jit
def _accumulate(
    own: gl.tensor,
    own_filled: gl.tensor,
    feed: gl.tuple,
    target: gl.tuple,
    HEAD: gl.constexpr,
    VARIANT: gl.constexpr,
) -> None:
    sources, ring, place, groups_ptr, steps, freed = feed
    memory, stats, filled = ring
    dk_view, dv_view, keys = target
    STAGES: gl.constexpr = freed.shape[0]
    BLOCK_KEYS: gl.constexpr = own.shape[1]
    BLOCK_HEAD: gl.constexpr = own.shape[2]
    WARPS: gl.constexpr = BLOCK_KEYS // 16
    SCORES: gl.constexpr = product_layout(BOX, WARPS)
    OPERAND: gl.constexpr = operand_layout(BLOCK_HEAD, WARPS)
    LOG2_SCALE: gl.constexpr = HEAD**-0.5 * _LOG2_E
    mbarrier.wait(own_filled, 0)
    k, v = own.index(0), own.index(1)
    if VARIANT & 1:
        k_held = k.load(operand_layout(BOX, WARPS))
    else:
        k_held = k
    if VARIANT & 2:
        v_held = v.load(operand_layout(BOX, WARPS))
    else:
        v_held = v

    blank = gl.zeros([BLOCK_KEYS, BOX], gl.float32, SCORES)
    dk = gl.zeros([BLOCK_KEYS, BLOCK_HEAD], gl.float32, product_layout(BLOCK_HEAD, WARPS))
    dv = gl.zeros([BLOCK_KEYS, BLOCK_HEAD], gl.float32, product_layout(BLOCK_HEAD, WARPS))
    # Queries past the end arrive as zeros and add nothing. Keys past the end are never stored.
    for step in range(steps):
        stage, later = step % STAGES, step + (STAGES - 1 if VARIANT & 8 else STAGES)
        later_group = gl.load(groups_ptr + later // 2, mask=later < steps, other=0)
        mbarrier.wait(filled.index(stage), (step // STAGES) & 1)
        q, grad = memory[1].index(2 * stage), memory[1].index(2 * stage + 1)
        pending_scores = warpgroup_mma(
            k_held, q.permute((1, 0)), blank, use_acc=False, is_async=True
        )
        pending_grads = warpgroup_mma(
            v_held, grad.permute((1, 0)), blank, use_acc=False, is_async=True
        )
        if VARIANT & 8:
            _fetch_step(sources, ring, place, later_group, later, steps)
        lse = stats.index(2 * stage).load(gl.SliceLayout(0, SCORES))
        scores = warpgroup_mma_wait(1, deps=[pending_scores])
        weights = gl.exp2(scores * LOG2_SCALE - lse[None, :])
        delta = stats.index(2 * stage + 1).load(gl.SliceLayout(0, SCORES))
        if VARIANT & 32:
            mbarrier.wait(own_filled, 0)
        if VARIANT & 4:
            dv_operand = gl.convert_layout(weights.to(k.dtype), OPERAND)
            pending_dv = warpgroup_mma(dv_operand, grad, dv, is_async=True)
            d_weights = warpgroup_mma_wait(1, deps=[pending_grads])
            d_scores = weights * (d_weights - delta[None, :])
            dk_operand = gl.convert_layout(d_scores.to(k.dtype), OPERAND)
        else:
            d_weights = warpgroup_mma_wait(0, deps=[pending_grads])
            d_scores = weights * (d_weights - delta[None, :])
            dk_operand = gl.convert_layout(d_scores.to(k.dtype), OPERAND)
            dv_operand = gl.convert_layout(weights.to(k.dtype), OPERAND)
            pending_dv = warpgroup_mma(dv_operand, grad, dv, is_async=True)
        pending_dk = warpgroup_mma(dk_operand, q, dk, is_async=True)
        dv, dk, dv_operand, dk_operand = warpgroup_mma_wait(
            0, deps=[pending_dv, pending_dk, dv_operand, dk_operand]
        )
        sync_warps()
        if VARIANT & 16:
            mbarrier.arrive(freed.index(stage))
        elif not VARIANT & 8:
            _fetch_step(sources, ring, place, later_group, later, steps)
    store_block(dk_view, keys, dk * HEAD**-0.5, HEAD)
    store_block(dv_view, keys, dv, HEAD)
