import pytest
import torch

from dsv_train.kernels.fp8.cast import cast_both_ways

pytestmark = pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])


@pytest.mark.parametrize("shape", [(1, 16), (70, 48), (256, 128), (301, 208)])
def test_both_layouts_hold_the_nearest_values(shape, dtype, device):
    torch.manual_seed(0)
    x = torch.randn(shape, device=device).bfloat16()
    straight, transposed, _ = cast_both_ways(x, torch.tensor(37.0, device=device), dtype)
    values = torch.arange(256, dtype=torch.uint8, device=device).view(dtype).float()
    least_error = (37 * x.float()[..., None] - values[values.isfinite()]).abs().amin(2)
    assert torch.equal((37 * x.float() - straight.float()).abs(), least_error)
    assert transposed.shape == (shape[1], -(-shape[0] // 16) * 16)
    assert torch.equal(transposed.float()[:, : shape[0]], straight.float().T)
    assert not transposed.float()[:, shape[0] :].any()


@pytest.mark.parametrize("shape", [(1, 16), (256, 128), (301, 208)])
def test_the_sums_are_of_the_unrounded_rows(shape, dtype, device):
    torch.manual_seed(0)
    x = torch.randn(shape, device=device).bfloat16()
    _, _, sums = cast_both_ways(x, torch.tensor(37.0, device=device), dtype, summed=True)
    torch.testing.assert_close(sums.sum(0), x.double().sum(0).float())


def test_large_values_saturate_and_nan_stays(dtype, device):
    x = torch.tensor([1e9, -1e9, torch.nan, 0] * 4, device=device).bfloat16()[None]
    straight, _, _ = cast_both_ways(x, torch.ones((), device=device), dtype)
    largest = torch.finfo(dtype).max
    assert straight[0, :2].tolist() == [largest, -largest]
    assert straight.float()[0, 2].isnan()
