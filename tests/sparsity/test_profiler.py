import numpy as np
import pytest
import torch

from dsv_train.attention.selectors import PredictedSelector, Share
from dsv_train.kernels.attention import sparse_attention_reference
from dsv_train.kernels.joint.text_keys import pack_text
from dsv_train.kernels.summarised_attention import summarised_attention_reference
from dsv_train.peers import RankGroup
from dsv_train.sparsity.attention_config import AttentionConfig
from dsv_train.sparsity.budgets import HARM_DENSITIES, KNEES, PROFILE_DENSITIES, tile_counts
from dsv_train.sparsity.groups import Geometry, split_runs
from dsv_train.sparsity.harm import measure_harms
from dsv_train.sparsity.profiler import draw_sample, observe
from tests.kernels.joint.reference import joint_reference


def select(config, projection, q, k, count, near=None):
    counts = q.new_full(q.shape[1:2], count, dtype=torch.int32)
    selector = PredictedSelector(config, projection, counts, count, None, Geometry(near=near))
    return selector(q, k, Share())


@pytest.mark.parametrize("tile_size, keep_own, near", [(64, True, 0), (1, False, 0), (1, True, 40)])
def test_the_profile_is_the_mass_that_the_real_selection_keeps(tile_size, keep_own, near, device):
    """With 16 groups of 16 the sample is every query, so the full attention is the reference."""
    config = AttentionConfig(group_size=16, tile_size=tile_size, keep_own=keep_own, probes=4)
    torch.manual_seed(0)
    q, k = 2 * torch.randn(2, 2, 256, 32, device=device)
    projection = torch.randn(2, 2, 32, 16, device=device) / 12
    favoured = torch.rand(16, 256, device=device).argsort()[:, :near].int() if near else None
    sample = draw_sample(
        config, 256, 0, Geometry(near=favoured), torch.Generator().manual_seed(0), device
    )
    seen = observe(q, k, k, projection, sample, config, RankGroup())

    attention = (q @ k.mT / 32**0.5).softmax(-1)
    for density in (1 / 4, 1) if tile_size > 1 else (1 / 16, 1 / 4, 9 / 16):
        count = int(density * 256 / tile_size)
        selection = select(config, projection, q[None], k[None], count, favoured)
        kept = (attention * selection.token_mask(256, 256)[0]).sum(-1).mean(-1)
        torch.testing.assert_close(
            seen.kept_mass[:, PROFILE_DENSITIES.tolist().index(density)], kept
        )
    torch.testing.assert_close(seen.statistics.key_gram, k.mT @ k / 256)
    torch.testing.assert_close(seen.statistics.key_mean, k.mean(1, keepdim=True))


@pytest.mark.parametrize("tokens", [64, 128, 79 * 64])
def test_a_local_head_needs_its_own_tiles_and_a_uniform_head_needs_all(tokens):
    config = AttentionConfig()
    torch.manual_seed(0)
    directions = torch.nn.functional.normalize(torch.randn(tokens, 32), dim=1)
    local = 20 * split_runs(directions, 64)[:, 0].repeat_interleave(64, 0)[:tokens]
    q = torch.stack([local, torch.zeros_like(local)])
    sample = draw_sample(config, tokens, 0, Geometry(), torch.Generator(), torch.device("cpu"))
    kept = observe(
        q, q, q, torch.zeros(2, 2, 32, 16), sample, config, RankGroup()
    ).kept_mass.numpy()
    own_share = min(1, 128 / tokens)
    assert kept[0, 1.1 * own_share <= np.append(PROFILE_DENSITIES[:-1], 2)].min() > 0.999
    np.testing.assert_allclose(kept[1], PROFILE_DENSITIES, atol=1e-5)


@pytest.mark.parametrize("summaries", [True, False])
@pytest.mark.parametrize("with_gradient", [True, False])
def test_harms_are_those_of_the_real_attention(summaries, with_gradient, device, monkeypatch):
    monkeypatch.setattr("dsv_train.sparsity.profiler._SCORES_AT_ONCE", 1)
    config, tokens = AttentionConfig(summaries=summaries), 1000
    torch.manual_seed(0)
    q, k, v, grad = torch.randn(4, 1, 2, tokens, 32, device=device)
    k += torch.randn_like(k[:, :, ::64]).repeat_interleave(64, 2)[:, :, :tokens]
    projection = torch.randn(2, 2, 32, 16, device=device) / 12
    sample = draw_sample(config, tokens, 0, Geometry(), torch.Generator().manual_seed(0), device)
    errors = observe(q[0], k[0], v[0], projection, sample, config, RankGroup()).errors
    harms = measure_harms(errors, grad[0][:, sample.measured] if with_gradient else None)

    dense = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    for budget, knee in [(0, 0), (5, 3), (7, 6)]:
        count = int(tile_counts(config, HARM_DENSITIES, tokens)[budget])
        selection = select(config, projection, q, k, count)
        out = sparse_attention_reference(q, k, v, selection)
        if summaries:
            out = summarised_attention_reference(q, k, v, selection, q.new_full((2,), KNEES[knee]))
        error = ((out - dense) * grad).sum(3, keepdim=True) if with_gradient else out - dense
        expected = error[0][:, sample.measured].square().sum((1, 2))
        torch.testing.assert_close(harms[:, knee, budget], expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("valid", [0, 30])
def test_text_counts_as_kept_and_lessens_the_harms(valid, device):
    config, tokens = AttentionConfig(), 1024
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, tokens + 40, 32, device=device)
    k[:, :, tokens:] *= 3
    mask = torch.arange(40, device=device)[None] >= 40 - valid
    projection = torch.randn(2, 2, 32, 16, device=device) / 12
    sample = draw_sample(config, tokens, 0, Geometry(), torch.Generator().manual_seed(0), device)
    video = [x[0, :, :tokens] for x in (q, k, v)]
    text = pack_text(k[:, :, tokens:], v[:, :, tokens:], mask)
    seen = observe(*video, projection, sample, config, RankGroup(), text)

    selection = select(config, projection, video[0][None], video[1][None], 4)
    sparse = joint_reference(q, k, v, tokens, selection, q.new_full((2,), KNEES[3]), mask)
    error = (sparse - joint_reference(q, k, v, tokens, None, None, mask))[0][:, sample.measured]
    harms = measure_harms(seen.errors, None)[:, 3, HARM_DENSITIES.tolist().index(1 / 4)]
    torch.testing.assert_close(harms, error.square().sum((1, 2)), rtol=1e-3, atol=0)

    logits = q[0][:, sample.measured] @ k[0].mT / 32**0.5
    logits[..., tokens : tokens + 40 - valid] = -torch.inf
    weights = logits.softmax(2)
    kept = selection.token_mask(tokens, tokens)[0][:, sample.measured]
    mass = 1 - (weights[..., :tokens] * ~kept).sum(2).mean(1)
    torch.testing.assert_close(seen.kept_mass[:, PROFILE_DENSITIES.tolist().index(1 / 4)], mass)
