import pytest
import torch
import torch.nn.functional as F

from dsv_train.sparsity.predictor import (
    GroupStatistics,
    Predictors,
    ScoreStatistics,
    factorise,
    kl_as_cosine_loss,
    kl_loss,
    predictor_loss,
)


def statistics_of(q, k):
    return ScoreStatistics(q, k.mT @ k / k.shape[-2], k.mean(-2, keepdim=True))


def test_the_loss_equals_that_of_the_score_matrices():
    torch.manual_seed(0)
    q, k = torch.randn(2, 3, 50, 32, dtype=torch.float64) + 0.3
    weights = torch.randn(2, 3, 32, 16, dtype=torch.float64) / 6
    true, guess = q @ k.mT, (q @ weights[0]) @ (k @ weights[1]).mT
    cosine = F.cosine_similarity(true, guess, dim=-1)
    error = ((true - guess).norm(dim=-1) / true.norm(dim=-1)) ** 2
    expected = (0.95 * (1 - cosine) + 0.05 * error).mean(-1)
    torch.testing.assert_close(predictor_loss(weights, statistics_of(q, k)), expected)


@pytest.fixture(scope="module")
def trained():
    """Scores of rank 8 and a little noise, with a mean key that dwarfs the rest."""
    torch.manual_seed(0)
    basis = torch.randn(1, 2, 8, 64) / 4
    q, k = torch.randn(2, 1, 2, 300, 8) @ basis + 0.05 * torch.randn(2, 1, 2, 300, 64)
    k += torch.randn(64)
    predictors = Predictors((1, 2, 64, 16), lr=3e-3, seed=0, device=torch.device("cpu"))
    losses = [predictors.fit(statistics_of(q, k)).item() for _ in range(100)]
    query_weight, key_weight = predictors.projections().unbind(1)
    return losses, q @ k.mT / 8, (q @ query_weight) @ (k @ key_weight).mT


def test_training_learns_low_rank_scores(trained):
    losses, true, guess = trained
    assert losses[0] > 0.3
    assert losses[-1] < 0.01
    assert (true.softmax(-1) - guess.softmax(-1)).abs().sum(-1).mean() < 0.2


def test_predicted_logits_have_the_true_spread_in_each_head(trained):
    _, true, guess = trained
    torch.testing.assert_close(guess.var(-1).mean(-1), true.var(-1).mean(-1), rtol=1e-3, atol=0)


def test_scores_that_are_all_zero_leave_the_predictor_finite():
    predictors = Predictors((1, 1, 32, 16), lr=3e-3, seed=0, device=torch.device("cpu"))
    loss = predictors.fit(statistics_of(*torch.zeros(2, 1, 1, 5, 32)))
    assert loss.isfinite().all()
    assert predictors.projections().isfinite().all()


def test_a_factorisation_is_the_best_low_rank_fit_of_the_normalised_rows():
    torch.manual_seed(0)
    q, k = torch.randn(2, 3, 200, 32) @ torch.randn(2, 3, 32, 32) + 0.5
    query_weight, key_weight = factorise(statistics_of(q, k), rank=8)
    norms = (q @ k.mT).norm(dim=-1, keepdim=True)
    left, values, right = torch.linalg.svd(q @ k.mT / norms)
    best = left[..., :8] * values[:, None, :8] @ right[:, :8]
    guess = (q @ query_weight) @ (k @ key_weight).mT / norms
    assert (guess - best).norm() < 0.01 * best.norm()


@pytest.mark.parametrize("tokens, scale", [(300, 1), (3, 1), (300, 0)])
def test_only_untrained_predictors_start_from_a_factorisation(tokens, scale):
    torch.manual_seed(0)
    first, second = scale * torch.randn(2, 2, 1, 2, tokens, 8) @ torch.randn(2, 2, 1, 2, 8, 64)
    predictors = Predictors((1, 2, 64, 16), lr=3e-3, seed=0, device=torch.device("cpu"))
    predictors.start_from(statistics_of(*first))
    assert predictors.fit(statistics_of(*first)) < (1e-3 if scale else 1)
    trained = predictors.projections()
    predictors.start_from(statistics_of(*second))
    assert torch.equal(predictors.projections(), trained)


def groups_of(probes, keys):
    scale = keys.shape[-1] ** -0.5
    return GroupStatistics(
        probes, keys, (probes @ keys.unsqueeze(-3).mT * scale).softmax(-1).mean(-2)
    )


def test_the_kl_loss_is_torchs_divergence_of_the_mean_rows():
    torch.manual_seed(0)
    probes, keys = torch.randn(3, 5, 4, 32).double(), torch.randn(3, 50, 32).double()
    weights = torch.randn(2, 3, 32, 16).double() / 5
    guess = groups_of(probes @ (weights[0] @ weights[1].mT)[:, None], keys).attention
    groups = groups_of(probes, keys)
    true, guess = (torch.distributions.Categorical(x) for x in (groups.attention, guess))
    expected = torch.distributions.kl_divergence(true, guess).mean(-1)
    torch.testing.assert_close(kl_loss(weights, groups), expected)


def test_the_kl_loss_reads_as_the_cosine_loss_for_small_scores():
    torch.manual_seed(0)
    groups = groups_of(
        0.05 * torch.randn(1, 200, 1, 32).double(), torch.randn(1, 2000, 32).double()
    )
    half_the_channels = torch.eye(32).double()[:, :16].expand(2, 1, 32, 16)
    loss = kl_as_cosine_loss(kl_loss(half_the_channels, groups), groups)
    assert loss.item() == pytest.approx(1 - 0.5**0.5, abs=0.02)


def test_kl_training_learns_the_attention_whatever_the_gain_was():
    torch.manual_seed(0)
    basis = torch.randn(8, 64) / 3
    groups = groups_of(torch.randn(1, 2, 16, 4, 8) @ basis, torch.randn(1, 2, 300, 8) @ basis)
    predictors = Predictors((1, 2, 64, 16), lr=3e-3, seed=0, device=torch.device("cpu"))
    predictors.gain.fill_(3)
    losses = [predictors.fit_kl(groups).item() for _ in range(100)]
    assert losses[-1] < min(0.01, losses[0] / 25)
    query_weight, key_weight = predictors.projections().unbind(1)
    logits = (groups.probes @ query_weight[:, :, None]) @ (groups.keys @ key_weight)[:, :, None].mT
    assert (logits.softmax(-1).mean(-2) - groups.attention).abs().sum(-1).mean() < 0.1
