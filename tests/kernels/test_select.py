import math

import pytest
import torch

from dsv_train.errors import UserError
from dsv_train.kernels.select import select_tiles, tile_scores
from dsv_train.kernels.selection import count_runs

pytestmark = pytest.mark.parametrize("backend", ["torch", "triton"], indirect=True)

DEFAULT = {"group_size": 128, "tile_size": 64}
PAPER = {"group_size": 8, "tile_size": 1}


def draw(place, dtype, groups, num_keys, num_probes=8, rank=16, batch=1, heads=2):
    probes = torch.randn(batch, heads, groups, num_probes, rank, device=place) * rank**-0.5 * 2
    keys = torch.randn(batch, heads, num_keys, rank, device=place)
    return probes.to(dtype), keys.to(dtype)


def select(probes, keys, counts, **options):
    on_device = torch.tensor(counts, dtype=torch.int32, device=keys.device)
    return select_tiles(probes, keys, on_device, **{"max_count": max(counts), **options})


def check_valid(selection, counts, num_tiles):
    assert (selection.counts.cpu() == torch.tensor(counts)[:, None]).all()
    tiles, in_use = selection.tiles, selection.in_use()
    assert ((tiles >= 0) & (tiles < num_tiles)).all()
    assert (tiles.diff() > 0)[in_use[..., 1:]].all()


def check_best(probes, keys, counts, group_size, tile_size, first_group=0, keep_own=True):
    """No dropped tile beats a freely kept one by more than float32 rounding."""
    selection = select(
        probes,
        keys,
        counts,
        group_size=group_size,
        tile_size=tile_size,
        first_group=first_group,
        keep_own=keep_own,
    )
    num_tiles = count_runs(keys.shape[2], tile_size)
    check_valid(selection, counts, num_tiles)
    scores = tile_scores(probes.double(), keys.double(), tile_size)
    for group in range(probes.shape[2] if keep_own else 0):
        begin = (first_group + group) * group_size
        scores[:, :, group, begin // tile_size : count_runs(begin + group_size, tile_size)] = 2
    kept = selection.mask(num_tiles)
    worst_kept = scores.masked_fill(~kept, 3).amin(-1)
    best_dropped = scores.masked_fill(kept, 0).amax(-1)
    assert (best_dropped <= worst_kept * (1 + 1e-5)).all()


def test_tile_scores_are_summed_mean_softmax(place):
    keys = torch.tensor([0, math.log(2), math.log(5)], device=place).view(1, 1, 3, 1)
    probes = torch.tensor([1.0, 0], device=place).view(1, 1, 1, 2, 1)
    with torch.autocast(place.type, torch.bfloat16):
        scores = tile_scores(probes, keys, tile_size=2)
    assert scores.flatten().tolist() == pytest.approx([(3 / 8 + 2 / 3) / 2, (5 / 8 + 1 / 3) / 2])


@pytest.mark.parametrize("squared, best", [(False, 0), (True, 1)])
def test_squaring_prefers_the_tile_that_one_probe_needs_much(place, squared, best):
    shares = torch.tensor([[0.35, 0.6, 0.03, 0.02], [0.35, 0.05, 0.3, 0.3]], device=place)
    keys = (shares / 2).log().repeat_interleave(2, dim=1).T[None, None]
    probes = torch.eye(2, device=place)[None, None, None]
    selection = select(
        probes, keys, [1], group_size=2, tile_size=2, keep_own=False, squared=squared
    )
    assert selection.tiles.item() == best


@pytest.mark.parametrize(
    "group_size, tile_size, num_probes, rank, num_keys, counts",
    [
        (128, 64, 8, 16, 600, [3, 10]),
        (128, 128, 8, 32, 640, [1, 3]),
        (128, 64, 8, 128, 300, [2, 4]),
        (128, 256, 8, 256, 1100, [2, 3]),  # Scored in pieces.
        (40, 24, 3, 5, 170, [3, 5]),
        (128, 64, 1, 16, 500, [2, 5]),
        (32, 1, 2, 16, 50, [33, 40]),
        (32, 1, 1, 16, 300, [32, 100]),
        (8, 1, 1, 8, 150, [150, 20]),
    ],
)
def test_keeps_the_best(place, half, group_size, tile_size, num_probes, rank, num_keys, counts):
    probes, keys = draw(place, half, count_runs(num_keys, group_size), num_keys, num_probes, rank)
    check_best(probes, keys, counts, group_size, tile_size)


@pytest.mark.parametrize("keep_own", [False, True])
@pytest.mark.parametrize("geometry, num_probes", [(DEFAULT, 8), (PAPER, 1)])
def test_a_shard_of_the_groups(place, geometry, num_probes, keep_own):
    probes, keys = draw(place, torch.float32, 2, 700, num_probes, batch=2, heads=1)
    check_best(probes, keys, [9], **geometry, first_group=3, keep_own=keep_own)


@pytest.mark.parametrize("tile_size, num_probes, listed", [(16, 8, 6), (1, 1, 140)])
def test_favoured_tiles_follow_the_own_ones(place, monkeypatch, tile_size, num_probes, listed):
    monkeypatch.setattr("dsv_train.kernels.select_triton._PROBE_ROWS", 2 * max(8, num_probes))
    monkeypatch.setattr("dsv_train.kernels.select_triton._SCRATCH_ELEMENTS", 1)
    probes, keys = draw(place, torch.float32, 3, 192, num_probes)
    num_tiles, own = 192 // tile_size, 16 // tile_size
    favoured = torch.rand(3, num_tiles, device=place).argsort()[:, :listed].int()
    counts = [own + 2, own + listed + 2]
    options = {"group_size": 16, "tile_size": tile_size, "first_group": 1, "favoured": favoured}
    selection = select(4 * probes, keys, counts, **options)
    best = tile_scores(4 * probes.double(), keys.double(), tile_size).argsort(descending=True)
    for head, count in enumerate(counts):
        for group in range(3):
            order = [*range(own * (1 + group), own * (2 + group)), *favoured[group].tolist()]
            order = list(dict.fromkeys(order + best[0, head, group].tolist()))
            assert selection.tiles[0, head, group, :count].tolist() == sorted(order[:count])


def test_many_tiles_and_large_logits(place, half):
    probes, keys = draw(place, half, 1, 16 * 1030, heads=1)
    check_best(probes * 8, keys, [100], 16, 16, first_group=1029)


def test_a_row_does_not_depend_on_the_rest_of_the_call(place, half, monkeypatch):
    monkeypatch.setattr("dsv_train.kernels.select_triton._PROBE_ROWS", 16)  # Two groups a block.
    probes, keys = draw(place, half, 4, 160)
    whole = select(probes, keys, [3, 5], group_size=16, tile_size=16)
    monkeypatch.setattr("dsv_train.kernels.select_torch._SCORE_ELEMENTS", 1)
    monkeypatch.setattr("dsv_train.kernels.select_triton._SCRATCH_ELEMENTS", 1)
    part = select(probes[:, 1:, 1:], keys[:, 1:], [5], group_size=16, tile_size=16, first_group=1)
    assert torch.equal(part.tiles, whole.tiles[:, 1:, 1:])


@pytest.mark.parametrize(
    "geometry, num_probes, expected",
    [(DEFAULT, 8, [0, 1, 4, 5]), (PAPER, 1, [0, 1, 2, *range(16, 24)])],
)
def test_ties_go_to_the_lower_tile(place, half, geometry, num_probes, expected):
    probes, keys = draw(place, half, 1, 512, num_probes, heads=1)
    selection = select(probes * 0, keys, [len(expected)], **geometry, first_group=2)
    assert selection.tiles.flatten().tolist() == expected


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "geometry, num_probes, poison",
    [
        *((DEFAULT, 8, poison) for poison in (torch.nan, torch.inf, -3e38)),
        (PAPER, 1, torch.nan),
        *(pytest.param(PAPER, 1, poison, marks=pytest.mark.slow) for poison in (torch.inf, -3e38)),
    ],
)
def test_values_that_are_not_finite_give_valid_tiles(place, geometry, num_probes, poison):
    probes, keys = draw(place, torch.float32, 2, 700, num_probes)
    probes[:, 0, 1] = keys[:, 1, 100:400] = poison
    selection = select(probes, keys, [9, 10], **geometry)
    check_valid(selection, [9, 10], count_runs(700, geometry["tile_size"]))


def test_counts_out_of_range_are_clamped(place, half):
    selection = select(*draw(place, half, 2, 256), [0, 9], max_count=3, **DEFAULT)
    check_valid(selection, [1, 3], 4)


def test_bad_input_is_explained(place, half):
    probes, keys = draw(place, half, 2, 256)
    with pytest.raises(UserError, match="number of tiles, 4"):
        select(probes, keys, [5, 5], **DEFAULT)
    with pytest.raises(UserError, match="Pass them as"):
        select(probes, keys, [2], **DEFAULT)
    with pytest.raises(UserError, match="one floating-point type"):
        select(probes.float(), keys, [2, 2], **DEFAULT)
    with pytest.raises(UserError, match=r"int32 \[groups, tiles\]"):
        select(probes, keys, [2, 2], **DEFAULT, favoured=torch.zeros(2, 1, device=place))
    with pytest.raises(UserError, match="first_group=-1"):
        select(probes, keys, [2, 2], **DEFAULT, first_group=-1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "group_size, tile_size, num_probes, tokens", [(128, 64, 8, 150_001), (32, 1, 1, 20_001)]
)
def test_long_clips(backend, device, group_size, tile_size, num_probes, tokens):
    if backend == "torch":
        pytest.skip("too long for a CPU")
    groups, num_tiles = count_runs(tokens, group_size), count_runs(tokens, tile_size)
    probes, keys = draw(device, torch.bfloat16, groups, tokens, num_probes, heads=4)
    check_best(probes, keys, [num_tiles // n for n in (10, 2, 100, 1)], group_size, tile_size)
