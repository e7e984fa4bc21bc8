import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from dsv_train.models.wan.rotated_norm import rotated_norm


def by_complex_numbers(x, gain, eps, angles):
    normed = F.rms_norm(x.flatten(2), gain.shape, gain, eps).view(*x.shape[:3], -1, 2)
    turned = torch.view_as_complex(normed) * torch.polar(torch.ones_like(angles), angles)
    return torch.view_as_real(turned).flatten(3)


def table(angles):
    cos, sin = angles.cos().float(), angles.sin().float()
    return cos.repeat_interleave(2, -1), torch.stack([-sin, sin], -1).flatten(-2)


def check(function, shape, dtype, device, trains_gain=True):
    torch.manual_seed(0)
    _, tokens, heads, size = shape
    x = (0.1 * torch.randn(shape, device=device)).to(dtype).requires_grad_()
    gain = torch.randn(heads * size, device=device, requires_grad=trains_gain)
    angles = 6 * torch.rand(tokens, 1, size // 2, device=device, dtype=torch.float64)
    grad_out = torch.randn_like(x.transpose(1, 2).contiguous()).transpose(1, 2)
    inputs = (x, gain) if trains_gain else (x,)
    out = function(x, gain, 0.01, *table(angles))
    expected = by_complex_numbers(x.double(), gain.double(), 0.01, angles)
    ours = out, *torch.autograd.grad(out, inputs, grad_out)
    theirs = expected.to(dtype), *torch.autograd.grad(expected, inputs, grad_out.double())
    for actual, true in zip(ours, theirs, strict=True):
        assert actual.dtype == true.dtype
        assert (actual - true).norm() < 4 * torch.finfo(true.dtype).eps * true.norm()


@pytest.mark.parametrize("trains_gain", [True, False])
@pytest.mark.parametrize("shape", [(1, 1, 1, 16), (2, 21, 3, 24), (1, 35, 12, 128)])
def test_the_result_and_the_gradients_are_those_of_complex_rotations(shape, trains_gain, device):
    check(rotated_norm, shape, torch.float32, device, trains_gain)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [12, 40])
def test_it_compiles_for_clips_of_any_length(heads, device):
    torch.compiler.reset()
    compiled = torch.compile(rotated_norm, fullgraph=True)
    for batch, tokens in [(1, 4096), (2, 1001), (3, 77)]:
        check(compiled, (batch, tokens, heads, 128), torch.bfloat16, device)
