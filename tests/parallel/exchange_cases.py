"""One block's attention under a given plan, beside masked attention over the whole clip."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from dsv_train.attention.context_attention import ContextAttention
from dsv_train.attention.selectors import PredictedSelector, Share, clip_geometry
from dsv_train.kernels.attention import sparse_attention_reference
from dsv_train.kernels.selection import count_runs
from dsv_train.kernels.summaries import summaries_reference
from dsv_train.kernels.summarised_attention import summarised_attention_reference
from dsv_train.models.layout import token_layout
from dsv_train.parallel import rank_plan as plans
from dsv_train.parallel.exchange import Link
from dsv_train.parallel.mesh import Mesh
from dsv_train.parallel.planning.fetch_survey import Survey
from dsv_train.parallel.rank_plan import Plan, token_bounds
from dsv_train.peers import RankGroup
from dsv_train.sparsity.attention_config import AttentionConfig


@dataclass(frozen=True)
class Case:
    plan: Plan
    tokens: int
    densities: tuple | None  # Of each head. None is dense.
    clips: int = 1
    head_size: int = 16
    config: AttentionConfig = AttentionConfig(rank=8)  # noqa: RUF009
    dtype: torch.dtype = torch.float32
    device: str = "cpu"
    recompute: bool = False
    in_parts: bool = True

    @property
    def counts(self):
        if self.densities is None:
            return None
        tiles = count_runs(self.tokens, self.config.tile_size)
        return tuple(max(2, round(density * tiles)) for density in self.densities)

    def inputs(self):
        """q, k, v and the output's gradient, laid out as the model has them, and the selector."""
        generator, heads = torch.Generator().manual_seed(0), len(self.plan.owners)
        shape = (4, self.clips, self.tokens, heads, self.head_size)
        tensors = torch.randn(shape, generator=generator).to(self.device, self.dtype)
        if self.counts is None:
            return tensors.transpose(2, 3), None
        # Picking channels rounds nothing, so a near tie cannot fall two ways on two splits.
        order = torch.rand(2, heads, self.head_size, generator=generator).argsort()
        projection = torch.eye(self.head_size)[order][..., : self.config.rank].to(self.device)
        counts = np.array(self.counts, dtype=np.int32)
        geometry = clip_geometry(token_layout((1, 1, self.tokens), projection.device), self.config)
        knees = np.linspace(0.5, 1.3, heads, dtype=np.float32)
        selector = PredictedSelector.from_host(self.config, projection, counts, knees, geometry)
        return tensors.transpose(2, 3), selector


def whole_clip(case):
    """The output and the gradients of q, k and v, in at least fp32, and the selection."""
    (*inputs, grad), selector = case.inputs()
    selection = selector and selector(*inputs[:2], Share())
    q, k, v = inputs = [x.float().requires_grad_() for x in inputs]
    if selection is None:
        out = (q @ k.mT * case.head_size**-0.5).softmax(-1) @ v
    elif selector.knees is None:
        out = sparse_attention_reference(q, k, v, selection)
    else:
        out = summarised_attention_reference(q, k, v, selection, selector.knees)
    results = torch.stack([out.detach(), *torch.autograd.grad(out, inputs, grad.float())])
    return results.cpu(), selection


def on_this_rank(case, build=ContextAttention):
    """This rank's part of the same, the bytes that it sent, and the surveyed remote shares."""
    plans.QUERIES_PER_PART = plans.PAIRS_PER_ROUND = 1 if case.in_parts else 2**30
    ranks, device = RankGroup(dist.group.WORLD), torch.device(case.device)
    start, stop = token_bounds(case.tokens, ranks.size)[ranks.rank : ranks.rank + 2]
    tensors, selector = case.inputs()
    *inputs, grad = tensors[:, :, :, start:stop]
    inputs = [x.requires_grad_() for x in inputs]

    link = Link(ranks)
    attend = build(link, case.plan, case.tokens, device)

    def block(*inputs):
        # As in the model, something after attention needs its output in the backward pass.
        return attend(*inputs, selector) * torch.ones((), device=device, requires_grad=True)

    run = partial(checkpoint, block, use_reentrant=False) if case.recompute else block
    out = run(*inputs)
    results = torch.stack([out.detach(), *torch.autograd.grad(out, inputs, grad)])
    surveyed = selector and case.plan.sequence_ranks > 1 and _survey(case, ranks, selector, inputs)
    return results.cpu(), link.bytes_sent, surveyed


def _survey(case, ranks, selector, inputs):
    """Of the first clip."""
    mesh = Mesh(torch.device(case.device), ranks, ranks)
    survey = Survey(mesh, 1, len(case.plan.owners))
    exchange = survey.exchange(case.tokens)
    share = Share(None, exchange.first_token, exchange.gather)
    survey.record(0, exchange, selector(inputs[0][:1], inputs[1][:1], share))
    return {cells: tuple(shares[0]) for cells, shares in survey.collect()[1].items()}


def run_cases(cases):
    return [on_this_rank(case) for case in cases]


def check_results(case, parts):
    """parts: each rank's output and gradients."""
    expected, _ = whole_clip(case)
    found = torch.cat(parts, dim=3)
    assert found.dtype == case.dtype
    if case.dtype == torch.float32:
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
        return
    found[1] = torch.where(_at_knee(case), expected[1], found[1])
    # For each tensor, clip and head. One rounding to bf16 is 2e-3, and a result has a few.
    errors = (found - expected).norm(dim=(3, 4)) / expected.norm(dim=(3, 4))
    assert errors.max() < 1e-2


def _at_knee(case):
    """The queries whose spread is within a rounding of the knee, where dQ has two values."""
    (q, k, v, _), selector = case.inputs()
    if selector is None or selector.knees is None:
        return torch.tensor(False)
    moments = summaries_reference(k.float(), v.float(), case.config.tile_size)[1]
    variance = (q.float() @ moments[..., : case.head_size] * q).mean(3, keepdim=True)
    return ((variance.sqrt() / selector.knees[:, None, None] - 1).abs() < 2**-9).cpu()
