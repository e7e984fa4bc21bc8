import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from dsv_train.kernels.summaries import summarise
from dsv_train.kernels.summarised_attention import (
    SUMMARISED_OP,
    attend_selected,
    summarised_attention_reference,
)
from tests.kernels.cases import (
    NAMES,
    check_against_float64,
    from_mask,
    fused_attention,
    fused_qkv,
    relative_error,
    uneven_selection,
    with_gradients,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def knees_for(q):
    """At unit scale the spread is about 1, so heads lie on both sides of their knees."""
    return torch.linspace(0.6, 1.3, q.shape[1], device=q.device)


def check(q, k, v, selection):
    """Allow twice what PyTorch's fused dense attention loses on these inputs, and one rounding."""
    grad_out, knees = torch.randn_like(q), knees_for(q)
    doubles = [x.double() for x in (q, k, v)], grad_out.double()
    exact = with_gradients(
        lambda *x: summarised_attention_reference(*x, selection, knees), *doubles
    )
    dense_exact = with_gradients(
        lambda q, k, v: (q @ k.mT / q.shape[3] ** 0.5).softmax(3) @ v, *doubles
    )
    dense = fused_attention(q, k, v, grad_out)
    actual = with_gradients(lambda *x: attend_selected(*x, selection, knees), (q, k, v), grad_out)
    for name, *results in zip(NAMES, actual, exact, dense, dense_exact, strict=True):
        allowed = 2 * relative_error(*results[2:]) + torch.finfo(q.dtype).eps
        assert relative_error(*results[:2]) <= allowed, name
    return actual[0]


def test_the_reference_on_numbers_worked_out_by_hand():
    q, k = torch.full((1, 1, 1, 1), 2.0), torch.tensor([0.0, 0, 0, 1, 2, 3]).view(1, 1, 6, 1)
    v = torch.tensor([5.0, 5, 5, 0, 4, 8]).view(1, 1, 6, 1)
    selection = from_mask(torch.tensor([[[[True, False]]]]), 1, 3)
    out = summarised_attention_reference(q, k, v, selection, torch.tensor([0.5]))
    # The skipped keys lie at -1, 0 and 1 from their mean, and their values four times as far.
    offset = 2 / 3 * math.tanh(1.5 * 1.5**0.5) / math.tanh(1.5)
    variance = (2 - 3 * offset**2) / 6
    spread = 2 * variance**0.5  # About 0.59, which is past the knee.
    weights = [1.5 * math.exp(2 * (2 + x) + 0.5 * (spread - 0.25)) for x in (offset, -offset)]
    values = [4 + 4 * x + 0.5 / spread * 2 * 4 * variance for x in (offset, -offset)]
    expected = (3 * 5 + weights[0] * values[0] + weights[1] * values[1]) / (3 + sum(weights))
    assert out.item() == pytest.approx(expected)


def test_tiles_of_two_equal_clusters_give_the_dense_output(place):
    q, k, v = fused_qkv(1, 2, 256, 32, torch.float32, place)
    members = torch.cat([64 * tile + torch.randperm(64) % 2 for tile in range(4)])
    k, selection = k[:, :, members], uneven_selection(q, k)
    dense = scaled_dot_product_attention(q.double(), k.double(), v.double())
    assert relative_error(attend_selected(q, k, v, selection, knees_for(q)), dense) < 1e-5


def test_the_gradients_are_those_of_the_output_by_finite_differences():
    """No gradient flows through the split, so a channel that is not varied decides it."""
    torch.manual_seed(0)
    q, k, v = (x.requires_grad_() for x in torch.randn(3, 1, 2, 19, 4, dtype=torch.float64))
    selection, knees = uneven_selection(q, k, 8, 7), knees_for(q)
    deciding = 1e4 * torch.randn_like(k[..., :1])

    def attend(q, k, v):
        wider = [torch.cat(x, 3) for x in ((q, 0 * deciding), (k, deciding), (v, 0 * deciding))]
        return attend_selected(*wider, selection, knees)

    torch.autograd.gradcheck(attend, (q, k, v))


def test_dk_stays_small_when_a_tiles_first_key_nears_its_mean(place):
    """The split then turns on the slightest move of that key."""
    q, k, v = fused_qkv(1, 2, 256, 32, torch.float32, place)
    tiles = k.unflatten(2, (4, 64))
    tiles[:, :, :, 0] = tiles[:, :, :, 1:].mean(3) + 1e-4 * tiles[:, :, :, 0]
    selection, grad = uneven_selection(q, k), torch.randn_like(q)
    ours = with_gradients(lambda *x: attend_selected(*x, selection, knees_for(q)), (q, k, v), grad)
    dense = with_gradients(scaled_dot_product_attention, (q, k, v), grad)
    assert ours[2].abs().max() < 2 * dense[2].abs().max()


def test_below_the_knee_a_summary_is_what_gaussian_keys_give():
    torch.manual_seed(0)
    q, k = torch.randn(1, 1, 8, 4).double() / 2, torch.randn(1, 1, 4 * 50_000, 4).double()
    v = k @ torch.randn(4, 4).double()
    # The tiles split along a channel that no query reads, so each half is Gaussian in the others.
    q[..., 0], k[..., 0] = 0, 100 * k[..., 0]
    selection = from_mask(torch.tensor([[[[True, False, False, False]]]]), 8, 50_000)
    dense = scaled_dot_product_attention(q, k, v)
    errors = [
        relative_error(attend_selected(q, k, v, selection, torch.tensor([knee])), dense)
        for knee in (9.0, 0)
    ]
    assert errors[0] < 0.01 and errors[1] > 0.5


@pytest.mark.parametrize("scale", [1, 4, 16])
@pytest.mark.parametrize("precision", ["half", "full"])
def test_large_logits(place, half, precision, scale):
    dtype = half if precision == "half" else torch.float32
    q, k, v = fused_qkv(1, 2, 193, 128 if place.type == "cuda" else 32, dtype, place, scale)
    check(q, k, v, uneven_selection(q, k))


@pytest.mark.parametrize("head_size", [16, 40, 64, 96, 128, 256])
def test_head_sizes(place, half, head_size):
    q, k, v = fused_qkv(1, 1, 130, head_size, half, place)
    check(q, k, v, from_mask(q.new_tensor([[[[0, 1, 0], [1, 0, 1]]]]).bool(), 128, 64))


@pytest.mark.parametrize(
    "group_size, tile_size, queries, keys",
    [
        (128, 128, 300, 300),
        (32, 4, 40, 270),
        (8, 64, 20, 129),
        (20, 7, 50, 99),
        (128, 64, 1, 256),
    ],
)
def test_geometries(place, half, group_size, tile_size, queries, keys):
    q, _, _ = fused_qkv(2, 1, queries, 32, half, place)
    _, k, v = fused_qkv(2, 1, keys, 32, half, place)
    check(q, k, v, uneven_selection(q, k, group_size, tile_size))


@pytest.mark.gpu
def test_many_blocks_of_summaries_whose_means_differ(place, half):
    q, k, v = fused_qkv(1, 2, 17_000, 128, half, place)
    k += torch.randn_like(k[:, :, ::64]).repeat_interleave(64, 2)[:, :, :17_000] + 1
    q = q[:, :, :1000]
    check(q, k, v, uneven_selection(q, k))


def test_constant_keys_inside_each_tile_give_the_dense_output(place, half):
    """The spread is then zero, where its square root has no derivative."""
    q, k, v = fused_qkv(1, 2, 200, 32, half, place)
    k = k[:, :, ::64].repeat_interleave(64, 2)[:, :, :200]
    out = check(q, k, v, uneven_selection(q, k))
    dense = scaled_dot_product_attention(q.double(), k.double(), v.double())
    assert relative_error(out, dense) < torch.finfo(half).eps


@pytest.mark.parametrize("scale", [1, 16])
def test_selecting_every_tile_gives_dense_attention(place, half, scale):
    q, k, v = fused_qkv(1, 2, 200, 32, half, place, scale)
    selection = from_mask(q.new_ones(1, 2, 2, 4).bool(), 128, 64)
    check_against_float64(
        q, k, v, selection, attend=lambda *x: attend_selected(*x, selection, knees_for(q))
    )


def test_shards_summaries_make_up_the_clips(place):
    _, k, v = fused_qkv(1, 2, 200, 32, torch.float32, place)
    whole = summarise(k, v, 64)
    first, second = (
        summarise(k[:, :, part], v[:, :, part], 64, 200) for part in (slice(128), slice(128, None))
    )
    torch.testing.assert_close(torch.cat([first.means, second.means], 2), whole.means)
    torch.testing.assert_close(first.moments + second.moments, whole.moments)


def test_cpu_path_in_several_chunks(monkeypatch):
    monkeypatch.setattr("dsv_train.kernels.summarising.skipped_cpu._SCORE_ELEMENTS", 1)
    torch.manual_seed(0)
    q, k, v = fused_qkv(2, 2, 300, 32, torch.float32, "cpu")
    check(q, k, v, uneven_selection(q, k))


def test_opcheck(device):
    q, k, v = (
        x.detach().requires_grad_() for x in fused_qkv(1, 2, 200, 64, torch.bfloat16, device)
    )
    selection, summaries = uneven_selection(q, k), summarise(k, v, 64)
    torch.library.opcheck(torch.ops.dsv_train.summarise.default, (k, v, 64, 200))
    tensors = [x.detach().requires_grad_() for x in (summaries.means, summaries.moments)]
    tensors += [knees_for(q), selection.tiles, selection.counts, None]
    tensors += [selection.tiles, selection.counts]
    torch.library.opcheck(SUMMARISED_OP, (q, k, v, *tensors, 128, 64, 200))


@pytest.mark.gpu
def test_it_repeats_bit_for_bit_and_never_waits_for_the_host(device):
    q, k, v = fused_qkv(1, 2, 9000, 128, torch.bfloat16, device)
    selection, knees, grad_out = uneven_selection(q, k), knees_for(q), torch.randn_like(q)
    torch.cuda.set_sync_debug_mode("error")
    try:
        first, second = (
            with_gradients(lambda *x: attend_selected(*x, selection, knees), (q, k, v), grad_out)
            for _ in range(2)
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, first, second))
