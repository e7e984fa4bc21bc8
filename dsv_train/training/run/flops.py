"""The floating-point operations that the model does for one clip.

They are those of matrix products, without what activation checkpointing repeats.
"""

from dataclasses import dataclass, replace
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from dsv_train.attention.context_plans import describe_job
from dsv_train.configs.schema import Config
from dsv_train.data import Batch
from dsv_train.kernels.selection import count_runs
from dsv_train.models.layout import token_layout
from dsv_train.parallel.planning.cost import Demand, Job, Passes, head_work
from dsv_train.parallel.planning.network import assumed_network
from dsv_train.parallel.planning.rates import Work
from dsv_train.training.model_building import DataShape, empty_model
from dsv_train.training.objective import draw, flow_errors, flow_inputs


@dataclass(frozen=True)
class ClipFlops:
    job: Job
    forward: float  # Both are without self-attention, whose work changes from step to step.
    backward: float
    is_joint: bool  # Whether the caption takes part in self-attention.

    def of_pass(self, sparsities: list[float], caption_tokens: float, backward: bool) -> float:
        """sparsities: of each block, where 0 is dense."""
        attention = sum(self._attention(sparsity, caption_tokens) for sparsity in sparsities)
        return self.forward + attention + backward * (self.backward + 2 * attention)

    def _attention(self, sparsity: float, caption_tokens: float) -> float:
        job = self.job
        kept = round((1 - sparsity) * job.heads * count_runs(job.tokens, job.tile_size))
        counts = tuple((kept + head) // job.heads for head in range(job.heads))
        demand = Demand(counts if sparsity else None)
        work = Work(*head_work(job, demand, 1, job.tokens).sum(0))
        text_pairs = self.is_joint * caption_tokens * (2 * job.tokens + caption_tokens)
        return float(
            work.dense_flops + work.sparse_flops + 4 * job.heads * job.head_size * text_pairs
        )


class _NoAttention(nn.Module):
    """Passes gradients to all its inputs, without a matrix product."""

    is_joint = False

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return q + k + v

    def joint(self, q: Tensor, k: Tensor, v: Tensor, *text: Tensor) -> tuple[Tensor, Tensor]:
        self.is_joint = True
        text_q, text_k, text_v, _ = text
        return q + k + v + (text_k + text_v).sum(), text_q


def count_flops(config: Config, data: DataShape, batch: Batch) -> ClipFlops:
    """Runs a copy of the model on the meta device, so it holds for any family and for a LoRA."""
    model, attention = empty_model(config, data, torch.float32), _NoAttention()
    model.set_attention([attention] * config.model.blocks)
    layout = token_layout(config.model.token_grid(batch.latents.shape[2:]), torch.device("cpu"))
    draws = [draw(config.objective, 0, place) for place in batch.places]
    inputs = {name: x[:1].to("meta") for name, x in flow_inputs(batch, draws, layout).items()}
    layout = replace(layout, all_positions=layout.all_positions.to("meta"))
    # torch.autocast refuses the meta device, even where it is asked to do nothing.
    with FlopCounterMode(display=False) as counter, patch("torch.autocast"):
        loss = flow_errors(model, inputs, layout, torch.float32).sum()
        forward = counter.get_total_flops()
        loss.backward()
    parallel, network = config.parallel, assumed_network(config.parallel, 1)
    job = describe_job(parallel, config.model, config.attention, network, Passes(), layout.total)
    return ClipFlops(job, forward, counter.get_total_flops() - forward, attention.is_joint)
