import pytest
import torch

from dsv_train.models.layout import token_layout
from dsv_train.sparsity.groups import (
    centre_probes,
    group_centres,
    nearest_tiles,
    own_tiles,
    pooled_probes,
    split_runs,
)


def test_probes_pool_parts_of_a_group_and_repeat_the_last_token():
    groups = split_runs(torch.arange(11.0)[:, None], 8)
    assert pooled_probes(groups, 2).flatten().tolist() == [1.5, 5.5, 9.25, 10]
    assert centre_probes(groups, torch.tensor([3, 1])).flatten().tolist() == [3, 9]


def test_the_centre_query_is_in_the_middle_of_its_cube():
    positions = token_layout((4, 8, 8), torch.device("cpu")).positions
    centres = positions[torch.arange(8) * 32 + group_centres(positions, 32)]
    assert set((centres[:, 1:] % 4).flatten().tolist()) <= {1, 2}


@pytest.mark.parametrize("group_size, tile_size", [(128, 64), (32, 1), (32, 64), (128, 128)])
def test_own_tiles_are_those_of_the_groups_tokens(group_size, tile_size):
    tokens = torch.arange(300)
    expected = torch.zeros(299 // group_size + 1, 299 // tile_size + 1, dtype=torch.bool)
    expected[tokens // group_size, tokens // tile_size] = True
    assert torch.equal(own_tiles(torch.arange(len(expected)), 300, group_size, tile_size), expected)


def test_a_window_keeps_its_own_tiles_and_then_the_nearest():
    positions = token_layout((7, 13, 19), torch.device("cpu")).positions
    middles = torch.stack([tile.float().mean(0) for tile in positions.split(64)[:-1]])
    window = nearest_tiles(positions, 7, 128, 64)
    assert (window.sort().values.diff() > 0).all()
    assert torch.equal(window[:, :4], nearest_tiles(positions, 4, 128, 64))
    for group, tokens in enumerate(positions.split(128)[:-1]):
        kept = set(window[group].tolist())
        own = {2 * group, 2 * group + 1}
        distances = dict(enumerate((middles - tokens.float().mean(0)).norm(dim=1).tolist()))
        assert own <= kept
        farthest_kept = max(far for tile, far in distances.items() if tile in kept - own)
        assert all(far >= farthest_kept for tile, far in distances.items() if tile not in kept)
