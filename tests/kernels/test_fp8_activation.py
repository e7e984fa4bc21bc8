import pytest
import torch
import torch.nn.functional as F

from dsv_train.kernels.fp8.activation import activated_product, activation_gradients

SHAPES = [(1, 16), (70, 48), (256, 128), (301, 208)]
pytestmark = pytest.mark.parametrize("gated", [False, True])


def case(shape, gated, device):
    """Inputs, and in float64 the activation and the gradients that autograd finds."""
    torch.manual_seed(0)
    x, factor, grad = (3 * torch.randn(3, *shape, device=device)).bfloat16()
    leaves = [each.double().requires_grad_() for each in (x, factor)[: 1 + gated]]
    hidden = F.silu(leaves[0]) * leaves[1] if gated else F.gelu(leaves[0], approximate="tanh")
    grads = torch.autograd.grad(hidden, leaves, grad.double())
    return x, factor if gated else None, grad, hidden.detach(), grads


def assert_rounded(cast, scaled):
    """Each value is the nearest in fp8."""
    info = torch.finfo(cast.dtype)
    most = 0.501 * info.eps * scaled.abs().clamp(min=info.tiny) + 1e-6 * info.max
    assert ((cast.double() - scaled).abs() <= most).all()


@pytest.mark.parametrize("shape", SHAPES)
def test_the_product_is_that_of_the_rounded_activation(shape, gated, device):
    x, factor, _, hidden, _ = case(shape, gated, device)
    weight = torch.randn(32, shape[1], device=device).to(torch.float8_e4m3fn)
    unit, bias = torch.tensor(0.1, device=device), torch.randn(32, device=device).bfloat16()
    out, largest, steepest = activated_product(x, factor, weight, unit, bias)
    assert largest.item() == pytest.approx(hidden.abs().max().item(), rel=1e-5)
    gates = torch.stack([x, factor]) if gated else torch.ones(())
    assert steepest.item() == pytest.approx(gates.abs().max().item(), rel=1e-5)
    step = hidden.abs().max() / 448
    rounded = (hidden / step).to(torch.float8_e4m3fn).double() * step
    wanted = F.linear(rounded, 0.1 * weight.double(), bias.double())
    assert (out - wanted).norm() < 0.004 * wanted.norm()


@pytest.mark.parametrize("shape", SHAPES)
def test_the_gradients_and_the_activation_are_rounded_once(shape, gated, device):
    x, factor, grad, hidden, grads = case(shape, gated, device)
    most, rows = hidden.abs().max().float(), shape[0]
    scale = 57344 / torch.stack(grads).abs().max().float()
    straight, transposed, sums, turned = activation_gradients(grad, x, factor, most, scale)
    assert_rounded(straight, scale * torch.stack(grads))
    assert torch.equal(transposed.float()[..., :rows], straight.float().mT)
    assert_rounded(turned[:, :rows].T, 448 / most * hidden)
    assert not transposed.float()[..., rows:].any()
    assert not turned.float()[:, rows:].any()
    if not gated:
        torch.testing.assert_close(sums.sum(0), grads[0].sum(0).float(), rtol=1e-4, atol=1e-4)
