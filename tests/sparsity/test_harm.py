import pytest
import torch

from dsv_train.sparsity.harm import selected_sums


@pytest.mark.parametrize("tile_size, tokens", [(1, 150), (64, 1000), (128, 512), (64, 30)])
@pytest.mark.parametrize("dtype, error", [(torch.float32, 1e-5), (torch.bfloat16, 2**-7)])
def test_selected_sums_are_those_of_the_masked_weights(tile_size, tokens, dtype, error, device):
    torch.manual_seed(0)
    weights = (2 * torch.randn(2, 5, 3, tokens, device=device)).softmax(3)
    v = torch.randn(2, tokens, 16, device=device).to(dtype)
    kept = torch.rand(2, 4, 5, -(-tokens // tile_size), device=device) < 0.5

    keys = kept[..., torch.arange(tokens) // tile_size].double()
    with_ones = torch.cat([v, torch.ones_like(v[..., :1])], dim=2).double()
    expected = torch.einsum("hgns,hjgs,hsd->hjgnd", weights.double(), keys, with_ones).flatten(2, 3)
    sums = selected_sums(weights, v, kept, tile_size)
    torch.testing.assert_close(sums, expected.float(), rtol=error, atol=error)
