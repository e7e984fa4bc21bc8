"""A warpgroup's share of dQ, through the selected keys and then through the summaries."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from dsv_train.kernels.hopper.primitives import (
    BOX,
    load_block,
    operand_layout,
    product_layout,
    row_dots,
    scale_rows,
    start_dots,
    store_block,
)
from dsv_train.kernels.hopper.ring import (
    free,
    free_moment,
    load_words,
    mask_summaries,
    take,
    take_moment,
    times_moment,
)
from dsv_train.kernels.row_access import LOG2_E
from dsv_train.kernels.summarising.skipped_terms import corrections, count_summaries

_LOG2_E = gl.constexpr(LOG2_E)


@gluon.jit
def differentiate(
    tensors: gl.tuple,
    ring: gl.tuple,
    work: gl.tuple,
    summaries: gl.tuple,
    HALF: gl.constexpr,
    TILE: gl.constexpr,
    HEAD: gl.constexpr,
) -> None:
    grad_view, q_view, out_view, dq_view, lse_ptr, exact_ptr = tensors
    row, batch, head, heads, first, num_queries, kept = work
    BLOCK_KEYS: gl.constexpr = ring[0].shape[1]
    BLOCK_HEAD: gl.constexpr = ring[0].shape[2]
    ROWS: gl.constexpr = gl.SliceLayout(1, product_layout(BLOCK_KEYS))
    SCALE: gl.constexpr = HEAD**-0.5
    LOG2_SCALE: gl.constexpr = SCALE * _LOG2_E
    place = (batch, head, first + HALF * BOX, num_queries)
    q = load_block(q_view, place, HEAD, BLOCK_HEAD, operand_layout(BLOCK_KEYS))
    grad = load_block(grad_view, place, HEAD, BLOCK_HEAD, operand_layout(BLOCK_KEYS))
    out = load_block(out_view, place, HEAD, BLOCK_HEAD, operand_layout(BLOCK_KEYS))
    delta = row_dots(out, grad, ROWS)
    offsets = HALF * BOX + gl.arange(0, BOX, ROWS)
    queries, in_group = first + offsets, row.to(gl.int64) * 4 * BOX + offsets
    inside, head_start = queries < num_queries, (batch * heads + head).to(gl.int64) * num_queries
    lse = gl.load(lse_ptr + head_start + queries, mask=inside, other=0.0)
    gl.store(exact_ptr + in_group, lse)
    gl.store(exact_ptr + in_group + 2 * BOX, delta)

    dq = gl.zeros([BOX, BLOCK_HEAD], gl.float32, product_layout(BLOCK_HEAD))
    if summaries is not None:
        buffer, bits_ptr, knee, clip_keys, per_query = summaries
        stats_ptr, shifted_ptr, weights_ptr = per_query
        pairs = 2 * head_start + queries
        spread = gl.load(stats_ptr + pairs, mask=inside, other=0.0)
        share = gl.load(stats_ptr + pairs + num_queries, mask=inside, other=0.0)
        lift, ratio = corrections(spread, knee, TILE)
        pulled = times_moment(grad, take_moment(buffer, 0).permute((1, 0)))
        free_moment(buffer)
        along_tilt = row_dots(pulled, q, ROWS) * SCALE
        shifted = (lse - lift, delta - ratio * along_tilt)
        gl.store(shifted_ptr + in_group, shifted[0])
        gl.store(shifted_ptr + in_group + 2 * BOX, shifted[1])
        gl.store(weights_ptr + pairs + num_queries, share * ratio * SCALE, mask=inside)
        dq = scale_rows(pulled, share * ratio)
        d_lift = -gl.where(ratio < 1, share * along_tilt / gl.maximum(spread * spread, 1e-30), 0.0)

    steps = gl.cdiv(kept, BLOCK_KEYS)
    for step in range(steps):
        dq = _step(q, grad, ring, step, dq, (lse, delta), LOG2_SCALE)[0]

    if summaries is not None:
        for index in range(gl.cdiv(count_summaries(clip_keys, TILE), BLOCK_KEYS)):
            block = (bits_ptr, index, clip_keys)
            dq, part = _step(q, grad, ring, steps + index, dq, shifted, LOG2_SCALE, block, TILE)
            d_lift += part
        # The derivative by sigma squared, through both the lift and the tilt.
        d_variance = d_lift * ratio / 2
        gl.store(weights_ptr + pairs, d_variance * (SCALE * SCALE), mask=inside)
        dq += scale_rows(times_moment(q, take_moment(buffer, 1)), d_variance * (2 * SCALE))
    store_block(dq_view, place, dq * SCALE, HEAD)


@gluon.jit
def _step(
    q: gl.tensor,
    grad: gl.tensor,
    ring: gl.tuple,
    step: gl.tensor,
    dq: gl.tensor,
    stats: gl.tuple,
    LOG2_SCALE: gl.constexpr,
    block: gl.tuple = None,
    TILE: gl.constexpr = None,
) -> tuple:
    """Returns dQ, and the sum of the gradients of each query's logits.

    block: for summaries, as `mask_summaries` takes it.
    """
    lse, delta = stats
    BLOCK_KEYS: gl.constexpr = ring[0].shape[1]
    SCORES: gl.constexpr = product_layout(BLOCK_KEYS)
    if block is not None:
        words = load_words(block, BLOCK_KEYS)
    k, v = take(ring, step, 0), take(ring, step, 1)
    blank = gl.zeros([BOX, BLOCK_KEYS], gl.float32, SCORES)
    pending_scores = start_dots(q, k, blank)
    pending_grads = start_dots(grad, v, blank)
    logits = warpgroup_mma_wait(1, deps=[pending_scores]) * LOG2_SCALE - lse[:, None]
    if block is not None:
        logits = mask_summaries(logits, words, block, TILE, 1.0)
    else:
        # Padding is zeros, and adds nothing to dQ as long as its weight is finite.
        logits = gl.minimum(logits, 0.0)
    weights = gl.exp2(logits)
    d_logits = weights * (warpgroup_mma_wait(0, deps=[pending_grads]) - delta[:, None])
    operand = gl.convert_layout(d_logits.to(q.dtype), operand_layout(dq.shape[1]))
    pending_dq = warpgroup_mma(operand, k, dq, is_async=True)
    free(ring, step, 1)
    total = gl.sum(d_logits, 1)
    dq, operand = warpgroup_mma_wait(0, deps=[pending_dq, operand])
    free(ring, step, 0)
    return dq, total
