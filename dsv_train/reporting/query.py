"""Where one query looks in one training clip, by a run's newest checkpoint."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dsv_train.attention.block_attention import BlockAttention
from dsv_train.attention.selectors import Share
from dsv_train.configs.command_configs import ReportConfig
from dsv_train.data import Batch
from dsv_train.errors import UserError
from dsv_train.models.model_config import ModelConfig
from dsv_train.training.checkpoint import list_checkpoints
from dsv_train.training.objective import Draw, flow_loss
from dsv_train.training.saved_model import load_as_trained, longest_clip, open_saved
from dsv_train.training.trainer import Runner

Place = tuple[int, int, int]

_HALF_NOISE = Draw(0.5, noise_seed=0, keeps_caption=True)
_PARTS = ("model", "predictors")
_BLOCKS, _HEADS = 3, 2
_MOST_CPU_OPERATIONS = 1e13  # A few minutes of one core.


class HeadView(NamedTuple):
    block: int
    head: int
    weights: np.ndarray  # [T, H, W] in tokens: the query's softmax over all keys.
    kept: np.ndarray | None  # Bool, likewise. None in a dense block.


@dataclass(frozen=True)
class QueryView:
    step: int
    clip: str
    frames: np.ndarray  # uint8 [T, H, W, 3], decoded from the cache.
    place: Place  # In tokens.
    heads: list[HeadView]


@torch.no_grad()
def view_query(run_dir: Path, config: ReportConfig) -> QueryView:
    """Raises a UserError that says what the run lacks."""
    if not list_checkpoints(run_dir):
        raise UserError("The run has no checkpoint.")
    with ExitStack() as holds:
        checkpoint = open_saved(run_dir, "The query cannot be shown.", holds, _PARTS)
        model = checkpoint.config.model
        blocks = _chosen("blocks", config.blocks, model.blocks, _BLOCKS)
        heads = _chosen("heads", config.heads, model.heads, _HEADS)
        cache, clip = longest_clip(run_dir, checkpoint)
        grid = model.token_grid(clip.latents.shape[2:])
        device = _device(model, math.prod(grid))
        frames = cache.codec(device).decode(clip.latents)[0].cpu().numpy()
        runner = load_as_trained(checkpoint, clip, device)
    t, h, w = (min(int(x * size), size - 1) for x, size in zip(config.query, grid, strict=True))
    views = view_heads(runner, clip, (t, h, w), blocks, heads)
    return QueryView(checkpoint.step, clip.names[0], frames, (t, h, w), views)


@torch.no_grad()
def view_heads(
    runner: Runner, clip: Batch, place: Place, blocks: list[int], heads: list[int]
) -> list[HeadView]:
    """One forward pass, with the blocks as sparse as they were trained."""
    grid = runner.config.model.token_grid(clip.latents.shape[2:])
    layout = runner.attention.prepare(grid)
    t, h, w = layout.positions.cpu().unbind(1)
    tokens = torch.empty(grid, dtype=torch.int64)  # Each place's number in the layout's order.
    tokens[t, h, w] = torch.arange(layout.total)
    query = int(tokens[place])
    views = []

    def look(block: int, module: nn.Module, qkv: tuple[Tensor, ...]) -> None:
        assert isinstance(module, BlockAttention)
        q, k, _ = qkv
        selection = None if module.selector is None else module.selector(q, k, Share())
        for head in heads:
            scores = (k[0, head].float() * q[0, head, query].float()).sum(-1)
            weights = (scores / math.sqrt(q.shape[-1])).softmax(0).cpu()[tokens].numpy()
            kept = None
            if selection is not None:
                row = 0, head, query // selection.group_size
                tiles = selection.tiles[row][: selection.counts[row]].cpu()
                kept = np.isin(tokens // selection.tile_size, tiles)
            views.append(HeadView(block, head, weights, kept))

    modules = runner.attention.modules
    hooks = [modules[block].register_forward_pre_hook(partial(look, block)) for block in blocks]
    flow_loss(runner.model, clip, [_HALF_NOISE], layout, runner.dtype)
    for hook in hooks:
        hook.remove()
    return views


def _chosen(name: str, asked: list[int], count: int, default: int) -> list[int]:
    if max(asked, default=0) >= count:
        raise UserError(
            f"report.{name}={asked} goes beyond this model's {count} {name}. "
            f"Give numbers from 0 to {count - 1}."
        )
    return sorted(set(asked or np.linspace(0, count - 1, default).round().astype(int).tolist()))


def _device(model: ModelConfig, tokens: int) -> torch.device:
    """The CPU wherever it will do, since the run itself may be filling the GPU."""
    in_a_block = 2 * tokens * model.width * (6 * model.width + 3 * model.mlp_size + 2 * tokens)
    if model.blocks * in_a_block <= _MOST_CPU_OPERATIONS:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError(f"A pass of this model over {tokens:,} tokens needs a GPU.")
    return torch.device("cuda:0")
