import pytest
import torch

from tests.kernels.cases import from_mask

transpose = pytest.importorskip("dsv_train.kernels.transpose")


def test_readers_are_the_transposed_mask_with_popular_tiles_first(device):
    torch.manual_seed(0)
    kept = torch.rand(1, 2, 40, 9, device=device) < 0.1
    kept[:, 0, :, 4] = kept[:, 1, :, 7] = True
    kept[..., 2] = False
    readers = transpose.find_readers(from_mask(kept, 128, 64), 9)
    for tile, column in enumerate(kept.mT.flatten(0, 2)):
        start, count = int(readers.starts[tile]), int(readers.counts[tile])
        assert readers.groups[start : start + count].tolist() == column.nonzero()[:, 0].tolist()
    assert sorted(readers.order[:2].tolist()) == [4, 9 + 7]
    assert sorted(readers.order.tolist()) == list(range(18))


@pytest.mark.gpu
def test_many_groups_and_long_rows(device):
    kept = torch.rand(2, 2, 2100, 700, device=device) < 0.5
    readers = transpose.find_readers(from_mask(kept, 128, 64), 700)
    tiles, groups = kept.mT.flatten(0, 2).nonzero().unbind(1)
    ranks = torch.arange(len(tiles), device=device) - torch.searchsorted(tiles.contiguous(), tiles)
    assert torch.equal(readers.groups[readers.starts[tiles] + ranks].long(), groups)
    assert int(readers.counts.sum()) == len(groups)
