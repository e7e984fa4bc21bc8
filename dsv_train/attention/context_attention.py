"""One block's attention over a clip that several ranks share."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from dsv_train.attention.joint import Text
from dsv_train.attention.selectors import Selector, Share
from dsv_train.attention.tap import Tap
from dsv_train.kernels.attention import sparse_attention
from dsv_train.kernels.joint.text_keys import (
    JointKeys,
    TextKeys,
    attend_all,
    attend_selected_and_text,
    keep_last_tile,
)
from dsv_train.kernels.summarised_attention import Skipped, attend_selected, summarised_attention
from dsv_train.parallel.exchange import Link
from dsv_train.parallel.heads import HeadExchange
from dsv_train.parallel.rank_plan import Plan, token_bounds
from dsv_train.parallel.replicated_text import attend_across_ranks
from dsv_train.parallel.sequence import SequenceExchange


class ContextAttention:
    """Carries out one plan for one clip length."""

    def __init__(self, link: Link, plan: Plan, tokens: int, device: torch.device) -> None:
        bounds = token_bounds(tokens, link.ranks.size)
        self.plan, self.tap = plan, Tap()
        self.heads = HeadExchange(link, plan, bounds, device)
        self.sequences = [SequenceExchange(link, plan, bounds, device)] * len(self.heads.rounds)
        if plan.slices:
            self.sequences[-1] = SequenceExchange(link, plan, bounds, device, sliced=True)
        self.splits_heads, self.splits_sequence = plan.head_ranks > 1, plan.sequence_ranks > 1

    # Transfer sizes depend on the data, which no compiled graph can hold.
    @torch.compiler.disable
    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        selector: Selector | None,
        text: TextKeys | None = None,
    ) -> Tensor:
        """q, k, v and the result: [B, H, this rank's video tokens, D]."""
        self.tap(q, k, v)
        exchange = self.heads
        if not self.splits_heads:
            sequence = self.sequences[0]
            share = Share(None, sequence.first_token)
            return self._attend(iter((q, k, v)), share, sequence, selector, text)
        rounds = zip(exchange.rounds, exchange.to_heads(q, k, v), self.sequences, strict=True)
        returns, carrier = [], exchange.carrier()
        for ours, arriving, sequence in rounds:
            share = Share(ours.heads, ours.first_query)
            out = self._attend(arriving, share, sequence, selector, text)
            returns.append(exchange.start_return(carrier, ours, out))
        return exchange.to_tokens(returns, len(q))

    @torch.compiler.disable
    def joint(
        self, q: Tensor, k: Tensor, v: Tensor, selector: Selector | None, text: Text
    ) -> tuple[Tensor, Tensor]:
        """The outputs of this rank's video tokens and of the text, which every rank holds."""
        out = self(q, k, v, selector, text.keys)
        return out, attend_across_ranks(text.q, k, v, text.keys, text.mask, self.heads.link.ranks)

    def _attend(
        self,
        arriving: Iterator[Tensor],
        share: Share,
        sequence: SequenceExchange,
        selector: Selector | None,
        text: TextKeys | None,
    ) -> Tensor:
        """arriving: q, k and v of this share."""
        if text is not None and share.heads is not None:
            text = text.of_heads(share.heads)
        if selector is None:
            parts = self._dense(arriving, sequence, text)
        else:
            parts = self._sparse(arriving, share, sequence, selector, text)
        if len(parts) == 1:
            return parts[0]
        return torch.cat([part.transpose(1, 2) for part in parts], dim=2).transpose(1, 2)

    def _dense(
        self, arriving: Iterator[Tensor], sequence: SequenceExchange, text: TextKeys | None
    ) -> list[Tensor]:
        q, k, v = arriving
        if not self.splits_sequence:
            return [_dense_attention(q, k, v, text)]
        parts = sequence.parts
        return [
            _dense_attention(queries, *gathered, None if text is None else text.of_heads(heads))
            for queries, heads, gathered in zip(
                parts.split(q), parts.heads, sequence.gather_parts(k, v), strict=True
            )
        ]

    def _sparse(
        self,
        arriving: Iterator[Tensor],
        share: Share,
        sequence: SequenceExchange,
        selector: Selector,
        text: TextKeys | None,
    ) -> list[Tensor]:
        q, k = next(arriving), next(arriving)
        # V is still on its way while the keys are selected.
        if self.splits_sequence:
            share = replace(share, gather_keys=sequence.gather)
        selection = selector(q, k, share)
        knees = None if selector.knees is None else share.of_heads(selector.knees)
        v = next(arriving)
        if not self.splits_sequence:
            if text is None:
                return [attend_selected(q, k, v, selection, knees)]
            return [attend_selected_and_text(q, text.after(k, v), selection, knees)]

        if text is not None:
            selection = keep_last_tile(selection, sequence.tokens)
        summarising = None if knees is None else sequence.start_summaries(k, v, selection.tile_size)
        fetches = sequence.fetch_parts(k, v, selection)
        summaries = [] if summarising is None else summarising()
        outputs = []
        for part, (queries, heads, (k, v, fetched)) in enumerate(
            zip(sequence.parts.split(q), sequence.parts.heads, fetches, strict=True)
        ):
            if text is not None:
                keys = text.of_heads(heads).after(k, v)
                k, v, fetched = keys.k, keys.v, keys.with_text(fetched)
            if knees is None:
                outputs.append(sparse_attention(queries, k, v, fetched))
            else:
                skipped = Skipped(summaries[part], selection.of_heads(heads), knees[heads])
                outputs.append(summarised_attention(queries, k, v, fetched, skipped))
        return outputs


def _dense_attention(q: Tensor, k: Tensor, v: Tensor, text: TextKeys | None) -> Tensor:
    if not q.shape[1]:
        # A rank without heads still takes part in the backward pass's exchanges.
        return q + k[:, :, :1] + v[:, :, :1]
    return attend_all(q, JointKeys(k, v, k.shape[2]) if text is None else text.after(k, v))
