from dataclasses import replace

import pytest
import torch

from dsv_train.errors import UserError
from dsv_train.kernels.attention import sparse_attention, sparse_attention_reference
from dsv_train.kernels.selection import Selection
from tests.kernels.cases import (
    check_against_float64,
    from_mask,
    fused_qkv,
    relative_error,
    uneven_selection,
    with_gradients,
)

# The interpreter warns of overflows in the rows of padded keys, which are never stored.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def test_reference_averages_the_kept_values():
    q, k = torch.zeros(1, 1, 3, 1), torch.zeros(1, 1, 5, 1)
    v = torch.tensor([1.0, 2, 4, 8, 16]).view(1, 1, 5, 1)
    tiles = torch.tensor([[0, 2], [1, -7]], dtype=torch.int32).view(1, 1, 2, 2)
    selection = Selection(tiles, torch.tensor([[[2, 1]]], dtype=torch.int32), 2, 2)
    out = sparse_attention_reference(q, k, v, selection)
    assert out.flatten().tolist() == pytest.approx([19 / 3, 19 / 3, 6])


@pytest.mark.parametrize("scale", [1, 4, 16])
@pytest.mark.parametrize("precision", ["half", "full"])
def test_large_logits(place, half, precision, scale):
    dtype = half if precision == "half" else torch.float32
    q, k, v = fused_qkv(1, 2, 193, 128, dtype, place, scale)
    check_against_float64(q, k, v, uneven_selection(q, k))


@pytest.mark.parametrize("head_size", [16, 32, 40, 64, 96, 256])
def test_head_sizes(place, half, head_size):
    q, k, v = fused_qkv(1, 2, 200, head_size, half, place)
    check_against_float64(q, k, v, uneven_selection(q, k))


@pytest.mark.parametrize("num_queries, num_keys", [(1, 130), (127, 65), (128, 256), (300, 63)])
def test_lengths(place, half, num_queries, num_keys):
    q, _, _ = fused_qkv(2, 2, num_queries, 64, half, place)
    _, k, v = fused_qkv(2, 2, num_keys, 64, half, place)
    check_against_float64(q, k, v, uneven_selection(q, k))


@pytest.mark.parametrize(
    "group_size, tile_size, tokens",
    [(128, 128, 300), (256, 64, 270), (32, 16, 99), (48, 48, 130), (20, 7, 99), (32, 1, 99)],
)
def test_geometries(place, half, group_size, tile_size, tokens):
    q, k, v = fused_qkv(1, 2, tokens, 64, half, place, scale=4)
    check_against_float64(q, k, v, uneven_selection(q, k, group_size, tile_size))


@pytest.mark.parametrize("is_deterministic", [False, True])
@pytest.mark.parametrize("group_size", [8, 32])
def test_few_single_keys(request, place, half, group_size, is_deterministic):
    """Few enough for the atomic backward pass. Groups of 8 need two words of reader bits."""
    if is_deterministic:
        request.getfixturevalue("deterministic")
    q, k, v = fused_qkv(1, 1, 270, 64, half, place)
    draws = torch.rand(1, 1, -(-270 // group_size), 270, device=place)
    selection = from_mask(draws.argsort() < 5, group_size, 1)
    check_against_float64(q, k, v, selection)


def test_padding_is_harmless_when_every_logit_is_very_negative(place, half):
    """A padded key's logit of zero then lies far above the log-sum-exp."""
    q, k, v = fused_qkv(1, 1, 70, 64, half, place)
    q += 6
    k -= 6
    check_against_float64(q, k, v, from_mask(q.new_ones(1, 1, 1, 2).bool(), 128, 64))


def test_dropped_tiles_are_never_read(place, half):
    q, k, v = fused_qkv(1, 2, 250, 64, half, place)
    kept = torch.tensor([[1, 0, 0, 1], [0, 0, 1, 0]], device=place).bool().expand(1, 2, 2, 4)
    selection, grad_out = from_mask(kept, 128, 64), torch.randn_like(q)
    expected = check_against_float64(q, k, v, selection, grad_out)
    k[:, :, 64:128] = v[:, :, 64:128] = torch.nan
    actual = with_gradients(lambda *x: sparse_attention(*x, selection), (q, k, v), grad_out)
    assert all(map(torch.equal, actual, expected))
    assert not any(grad[:, :, 64:128].any() for grad in actual[2:])


def test_expanded_selection_and_awkward_strides(place, half):
    q, k, v = torch.randn(3, 2, 2, 64, 131, dtype=half, device=place).mT
    one = uneven_selection(q[:1, :1], k[:1, :1])
    selection = replace(
        one, tiles=one.tiles.short().expand(2, 2, -1, -1), counts=one.counts.expand(2, 2, -1)
    )
    grad_out = q.new_ones(()).expand_as(q)
    for result in check_against_float64(q, k, v, selection, grad_out):
        assert result.transpose(1, 2).is_contiguous()


def test_cpu_path_in_several_chunks(monkeypatch):
    monkeypatch.setattr("dsv_train.kernels.attention_cpu._GATHERED_ELEMENTS", 5000)
    q, k, v = fused_qkv(2, 2, 150, 16, torch.float32, "cpu")
    check_against_float64(q, k, v, uneven_selection(q, k, 32, 16))


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda q, k, v, s: (q[0], k, v, s), "Pass q as"),
        (lambda q, k, v, s: (q, k, v[:, :, 1:], s), "Pass q as"),
        (lambda q, k, v, s: (q, k.half(), v, s), "one floating-point type"),
        (lambda q, k, v, s: (q, k.to("meta"), v, s), "Move k, v"),
        (lambda q, k, v, s: (q, k, v, replace(s, group_size=64)), r"must be \(1, 2, 4\)"),
        (lambda q, k, v, s: (q, k, v, replace(s, tile_size=0)), "at least 1"),
        (lambda q, k, v, s: (q, k, v, replace(s, counts=s.counts.long())), "int32"),
    ],
)
def test_bad_input_is_explained(change, message):
    q, k, v = fused_qkv(1, 2, 200, 16, torch.float32, "cpu")
    with pytest.raises(UserError, match=message):
        sparse_attention(*change(q, k, v, uneven_selection(q, k)))


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize(
    "head_size, dtype, message", [(320, torch.float16, "up to 256"), (64, torch.float64, "float32")]
)
def test_triton_refuses_what_it_cannot_run(place, head_size, dtype, message):
    q, k, v = fused_qkv(1, 1, 8, head_size, dtype, place)
    with pytest.raises(UserError, match=message):
        sparse_attention(q, k, v, uneven_selection(q, k))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "portable"], indirect=True)
@pytest.mark.parametrize(
    "head_size, dtype, group_size, tile_size",
    [
        (64, torch.bfloat16, 128, 64),
        (96, torch.bfloat16, 128, 64),
        (128, torch.bfloat16, 128, 64),
        (128, torch.float16, 128, 64),
        (128, torch.bfloat16, 128, 128),
        (128, torch.bfloat16, 32, 1),
        (256, torch.bfloat16, 128, 64),
    ],
)
def test_long_lists_are_right_and_repeatable(
    place, deterministic, head_size, dtype, group_size, tile_size
):
    """Enough work to wrap every ring of buffers and fill the GPU, so that a race would show."""
    q, k, v = fused_qkv(2, 3, 4999, head_size, dtype, place, scale=2)
    selection, grad_out = uneven_selection(q, k, group_size, tile_size), torch.randn_like(q)
    first = check_against_float64(q, k, v, selection, grad_out)
    for _ in range(10):
        again = with_gradients(lambda *x: sparse_attention(*x, selection), (q, k, v), grad_out)
        assert all(map(torch.equal, again, first))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "portable"], indirect=True)
def test_offsets_past_two_to_the_31(place):
    """524,288 tokens and 16 heads. The last tiles are read by a few groups, all checked here."""
    tokens, heads = 2**19, 16
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    q, k, v = fused_qkv(1, heads, tokens, 128, torch.bfloat16, place)
    assert (tokens - 1) * q.stride(2) > 2**31
    groups = torch.tensor([0, 2047, 3000, 4095], device=place)
    tiles = torch.tensor([1, 5000, 8190, 8191], device=place)
    lists = (
        torch.randint(2, 1000, (1, heads, 4096, 1), device=place) + 1000 * torch.arange(4).cuda()
    )
    lists[:, :, groups] = tiles
    counts = torch.full((1, heads, 4096), 4, dtype=torch.int32, device=place)
    selection, grad_out = Selection(lists.int(), counts, 128, 64), torch.randn_like(q)
    actual = with_gradients(lambda *x: sparse_attention(*x, selection), (q, k, v), grad_out)

    queries = (groups[:, None] * 128 + torch.arange(128, device=place)).flatten()
    keys = (tiles[:, None] * 64 + torch.arange(64, device=place)).flatten()
    exact = with_gradients(
        torch.nn.functional.scaled_dot_product_attention,
        [x[:, :, rows].double() for x, rows in ((q, queries), (k, keys), (v, keys))],
        grad_out[:, :, queries].double(),
    )
    for ours, truth, rows in zip(actual, exact, (queries, queries, keys, keys), strict=True):
        assert relative_error(ours[:, :, rows], truth) < torch.finfo(torch.bfloat16).eps
