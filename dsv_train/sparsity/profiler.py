"""Measures, on a bounded sample, what the predicted tiles would keep and what they would miss."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dsv_train.kernels.joint.text_keys import TextKeys
from dsv_train.kernels.select_torch import favour
from dsv_train.kernels.selection import count_runs
from dsv_train.kernels.summaries import summarise
from dsv_train.peers import RankGroup
from dsv_train.sparsity.attention_config import AttentionConfig
from dsv_train.sparsity.budgets import HARM_DENSITIES, PROFILE_DENSITIES, tile_counts
from dsv_train.sparsity.groups import Geometry, centre_probes, own_tiles, pooled_probes
from dsv_train.sparsity.harm import Errors, collect_errors, selected_sums, summarised_sums
from dsv_train.sparsity.predictor import GroupStatistics, ScoreStatistics

MEASURED_QUERIES = 256
KL_GROUPS = 16
_HARM_GROUPS = 64  # Harm varies more between groups than mass does.
SAMPLED_ROWS = 256  # For the predictors' loss.
SAMPLED_KEYS = 2048  # For their KL loss.
_SCORES_AT_ONCE = 2**27


@dataclass(frozen=True)
class Sample:
    """Which queries to measure, in a clip of `tokens` of which this rank's begin at `start`."""

    tokens: int
    start: int
    queries: Tensor  # Every token of the sampled groups, then the rows for the predictors.
    members: Tensor  # The places in a group whose true attention is computed.
    measured: Tensor  # Those queries' tokens.
    keys: Tensor | None  # For the KL loss.
    geometry: Geometry  # Of the sampled groups.
    first_tiles: Tensor  # Bool [groups, T]: kept whatever their score.
    knots: Tensor  # The profile's densities, in tiles.
    budgets: Tensor  # The harms' densities in whole tiles, and then all tiles.


class Observation(NamedTuple):
    statistics: ScoreStatistics
    kept_mass: Tensor  # [H, len(PROFILE_DENSITIES)]
    groups: GroupStatistics | None
    errors: Errors | None


def draw_sample(
    config: AttentionConfig,
    tokens: int,
    start: int,
    geometry: Geometry,
    generator: torch.Generator,
    device: torch.device,
) -> Sample:
    def here(x: Tensor) -> Tensor:
        return x.to(device, non_blocking=True)

    size, count = config.group_size, KL_GROUPS
    if config.measures_harm:
        count = min(_HARM_GROUPS, count_runs(tokens, size))
    groups = torch.randperm(count_runs(tokens, size), generator=generator)[:count]
    in_groups = (groups[:, None] * size + torch.arange(size)).clamp(max=tokens - 1)
    rows = torch.randint(tokens, (SAMPLED_ROWS,), generator=generator)
    stride = count_runs(size * count, MEASURED_QUERIES)
    members = torch.arange(size // stride) * stride
    members += torch.randint(stride, members.shape, generator=generator)
    keys = torch.randint(tokens, (SAMPLED_KEYS,), generator=generator)
    groups = here(groups)
    return Sample(
        tokens=tokens,
        start=start,
        queries=here(torch.cat([in_groups.flatten(), rows])),
        members=here(members),
        measured=here(in_groups[:, members].flatten()),
        keys=here(keys) if config.predictor_objective == "kl" else None,
        geometry=geometry.of(groups),
        first_tiles=own_tiles(groups, tokens, size, config.tile_size) & config.keep_own,
        knots=here(torch.tensor(PROFILE_DENSITIES).float() * count_runs(tokens, config.tile_size)),
        budgets=here(torch.from_numpy(tile_counts(config, np.append(HARM_DENSITIES, 1), tokens))),
    )


def observe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    projection: Tensor,
    sample: Sample,
    config: AttentionConfig,
    ranks: RankGroup,
    text: TextKeys | None = None,
) -> Observation:
    """q, k, v: this rank's whole tiles of one clip, [H, S, D]. projection: [2, H, D, R].

    text: that clip's. It is always kept, so it counts towards the mass and lessens the errors.
    """
    queries = ranks.sum(local_rows(q, sample.queries, sample.start))
    groups = queries[:, :-SAMPLED_ROWS].unflatten(1, (-1, config.group_size))
    centres, near = sample.geometry
    if centres is None:
        probes = pooled_probes(groups, config.probes)
    else:
        probes = centre_probes(groups, centres)
    query_weight, key_weight = projection.to(q.dtype)
    members = groups[:, :, sample.members] * q.shape[-1] ** -0.5

    low_rank = probes * config.probe_gain @ query_weight[:, None]
    rows = _softmax_rows(low_rank, k @ key_weight, sample, ranks)
    shares = (_by_tile(weights, config) for _, weights, _ in rows)
    scores = [(x.square() if config.summarises else x).mean(2) for x in shares]
    guess = _whole_clip(scores, sample, config, ranks)
    if near is not None:
        favour(guess, near)
    guess.masked_fill_(sample.first_tiles, torch.inf)
    order = guess.argsort(dim=-1, descending=True, stable=True)
    true, errors = _true_attention(members, k, v, order, sample, config, ranks, text)
    kept = F.pad(true.gather(-1, order).mean(1).cumsum(-1), (1, 0))  # [H, T + 1]
    if text is not None:
        kept = kept + (1 - kept[:, -1:]).clamp(min=0)
    below = sample.knots.floor()
    kept_mass = kept[:, below.long()].lerp(
        kept[:, sample.knots.ceil().long()], sample.knots - below
    )

    key_gram = ranks.sum(_gram(k)) / sample.tokens
    key_mean = ranks.sum(k.sum(1, keepdim=True, dtype=torch.float32)) / sample.tokens
    statistics = ScoreStatistics(queries[:, -SAMPLED_ROWS:].float(), key_gram, key_mean)
    if sample.keys is None:
        return Observation(statistics, kept_mass, None, errors)
    keys = ranks.sum(local_rows(k, sample.keys, sample.start))
    return Observation(statistics, kept_mass, _group_statistics(probes, members, keys), errors)


def local_rows(x: Tensor, tokens: Tensor, start: int) -> Tensor:
    """These tokens of the shard x [H, S, D], with zeros for those that other ranks hold."""
    places = tokens - start
    inside = places.clamp(0, x.shape[1] - 1)
    return x[:, inside] * (inside == places)[:, None]


def _true_attention(
    members: Tensor,
    k: Tensor,
    v: Tensor,
    order: Tensor,
    sample: Sample,
    config: AttentionConfig,
    ranks: RankGroup,
    text: TextKeys | None,
) -> tuple[Tensor, Errors | None]:
    """Each tile's mass [H, G, T], and the errors of keeping the first tiles of `order`."""
    rows, size = _softmax_rows(members, k, sample, ranks), config.tile_size
    text_sums: list[Tensor] = []
    if text is not None:
        rows = _beside_text(rows, members, text, text_sums)
    if not config.measures_harm:
        masses = [_by_tile(weights.mean(2), config) for _, weights, _ in rows]
        return _whole_clip(masses, sample, config, ranks), None
    places = order.argsort(-1).narrow(2, sample.start // size, count_runs(k.shape[1], size))
    summaries = summarise(k[None], v[None], size, sample.tokens) if config.summarises else None
    masses, selected, summarised = [], [], []
    for heads, weights, lse in rows:
        kept = places[heads, None] < sample.budgets[:, None, None]
        masses.append(_by_tile(weights.mean(2), config))
        selected.append(selected_sums(weights, v[heads], kept, size))
        if summaries is not None:
            means = summaries.means[0, heads]
            summarised.append(summarised_sums(members[heads], lse, means, kept, k.shape[1], size))
    sums = None
    if summaries is not None:
        summaries = replace(summaries, moments=ranks.sum(summaries.moments.float()))
        sums = ranks.sum(torch.cat(summarised))
    exact = ranks.sum(torch.cat(selected))
    if text_sums:
        exact = exact + torch.cat(text_sums)[:, None]
    errors = collect_errors(members.flatten(1, 2), exact, sums, summaries)
    return _whole_clip(masses, sample, config, ranks), errors


def _beside_text(
    rows: Iterator[tuple[slice, Tensor, Tensor]],
    members: Tensor,
    text: TextKeys,
    sums: list[Tensor],
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """`_softmax_rows` with the text in the softmax. The text's `selected_sums` go into `sums`."""
    logits = (members @ text.k[0, :, None].mT).float()
    if text.lengths is not None:
        padding = torch.arange(logits.shape[3], device=logits.device) >= text.lengths
        logits.masked_fill_(padding, -torch.inf)
    values = F.pad(text.v[0].float(), (0, 1), value=1)
    for heads, weights, video_lse in rows:
        lse = video_lse.logaddexp(logits[heads].logsumexp(3, keepdim=True))
        sums.append((logits[heads] - lse).exp().flatten(1, 2) @ values[heads])
        yield heads, weights.mul_((video_lse - lse).exp()), lse


def _group_statistics(probes: Tensor, members: Tensor, keys: Tensor) -> GroupStatistics:
    # A short clip's groups are repeated, since ranks that did not see it must know the shapes.
    some = torch.arange(KL_GROUPS, device=keys.device) % probes.shape[1]
    attention = (members[:, some] @ keys[:, None].mT).softmax(-1, dtype=torch.float32).mean(2)
    return GroupStatistics(probes[:, some].float(), keys.float(), attention)


def _gram(k: Tensor) -> Tensor:
    """K^T K in fp32: rounded to bf16, it would lose the keys' spread beside their mean."""
    if k.dtype == torch.float32 or not k.is_cuda:
        return k.float().mT @ k.float()
    return torch.bmm(k.mT, k, out_dtype=torch.float32)


def _softmax_rows(
    rows: Tensor, keys: Tensor, sample: Sample, ranks: RankGroup
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """A few heads at a time: their weights on the local keys, and the whole clip's log-sum-exp.

    rows: [H, G, n, D]. keys: [H, S, D]. The weights are [heads, G, n, S].
    """
    at_once = max(1, _SCORES_AT_ONCE * ranks.size // (rows[0, ..., 0].numel() * sample.tokens))
    for first in range(0, len(rows), at_once):
        heads = slice(first, first + at_once)
        logits = (rows[heads].flatten(1, 2) @ keys[heads].mT).unflatten(1, rows.shape[1:3])
        weights = logits.softmax(-1, dtype=torch.float32)
        local = logits.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()
        lse = ranks.logsumexp(local)
        if ranks.size > 1:
            weights *= (local - lse).exp()
        yield heads, weights, lse


def _by_tile(weights: Tensor, config: AttentionConfig) -> Tensor:
    size = config.tile_size
    return F.pad(weights, (0, -weights.shape[-1] % size)).unflatten(-1, (-1, size)).sum(-1)


def _whole_clip(
    parts: list[Tensor], sample: Sample, config: AttentionConfig, ranks: RankGroup
) -> Tensor:
    """Some heads' [heads, G, local tiles] each -> [H, G, T]."""
    by_tile, earlier = torch.cat(parts), sample.start // config.tile_size
    later = count_runs(sample.tokens, config.tile_size) - earlier - by_tile.shape[-1]
    return ranks.sum(F.pad(by_tile, (earlier, later)))
