import itertools
import random

import pytest
import torch

from dsv_train.models.layout import token_layout

CPU = torch.device("cpu")
RANDOM = random.Random(0)
GRIDS = [
    (1, 1, 1),
    (1, 1, 300),
    (9, 1, 1),
    *(tuple(RANDOM.choices(range(1, 24), k=3)) for _ in range(12)),
]


def extents(positions, run):
    runs = positions[: len(positions) // run * run].view(-1, run, 3)
    return runs.amax(1) - runs.amin(1) + 1


@pytest.mark.parametrize("grid", GRIDS)
def test_every_token_comes_once(grid):
    positions = token_layout(grid, CPU).positions.tolist()
    assert sorted(map(tuple, positions)) == list(itertools.product(*map(range, grid)))


@pytest.mark.parametrize("run, box", [(32, [2, 4, 4]), (64, [4, 4, 4]), (128, [4, 4, 8])])
def test_a_grid_of_powers_of_two_falls_into_boxes(run, box):
    assert extents(token_layout((16, 32, 32), CPU).positions, run).unique(dim=0).tolist() == [box]


@pytest.mark.parametrize("grid", [(21, 30, 52), (13, 45, 80), (1, 60, 104), (5, 7, 100)])
@pytest.mark.parametrize("run", [64, 128])
def test_runs_are_compact_on_any_grid(grid, run):
    runs = token_layout(grid, CPU).positions.float().split(run)[:-1]
    spread = torch.stack([each.var(0, correction=0).sum() for each in runs])
    # A cube or a square of this many tokens: the variance along a side of n is (n * n - 1) / 12.
    axes = 2 if grid[0] == 1 else 3
    ideal = axes * (run ** (2 / axes) - 1) / 12
    assert spread.mean() < 1.25 * ideal
    assert spread.max() < 1.75 * ideal


def test_a_token_holds_the_patch_at_its_position():
    latents = torch.randn(2, 3, 4, 6, 15)
    layout = token_layout((2, 3, 5), CPU).part(7, 19)
    tokens = layout.to_tokens(latents)
    assert tokens.shape == (2, 12, 36)
    for token, (t, h, w) in zip(tokens.unbind(1), layout.positions.tolist(), strict=True):
        patch = latents[:, :, 2 * t : 2 * t + 2, 2 * h : 2 * h + 2, 3 * w : 3 * w + 3]
        assert torch.equal(token, patch.flatten(1))


def test_the_parts_of_a_clip_restore_it():
    latents = torch.randn(2, 3, 4, 6, 15)
    whole = token_layout((2, 3, 5), CPU)
    parts = whole.part(0, 11), whole.part(11, 30)
    assert torch.equal(sum(p.to_latents(p.to_tokens(latents), (2, 2, 3)) for p in parts), latents)
