"""One block's attention over a clip that several ranks share."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dsv_train.attention.selectors import Selector, Share
from dsv_train.kernels.attention import sparse_attention
from dsv_train.parallel.exchange import Link
from dsv_train.parallel.heads import HeadExchange
from dsv_train.parallel.plan import Plan, token_bounds
from dsv_train.parallel.sequence import SequenceExchange


class ContextAttention:
    """Carries out one plan for one clip length."""

    def __init__(self, link: Link, plan: Plan, tokens: int, device: torch.device) -> None:
        bounds = token_bounds(tokens, link.ranks.size)
        self.plan = plan
        self.heads = HeadExchange(link, plan, bounds, device)
        self.sequence = SequenceExchange(link, plan, bounds)

    # Transfer sizes depend on the data, which no compiled graph can hold.
    @torch.compiler.disable
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, selector: Selector | None) -> Tensor:
        arriving = self.heads.to_heads(q, k, v)
        q, k = next(arriving), next(arriving)
        if selector is None:
            k, v = self.sequence.gather(k), self.sequence.gather(next(arriving))
            return self.heads.to_tokens(_dense(q, k, v))

        # V is still on its way while the keys are selected.
        share = Share(self.heads.heads, self.sequence.first_token, self.sequence.gather)
        selection = selector(q, k, share)
        fetched = self.sequence.fetch(k, next(arriving), selection)
        parts = [sparse_attention(q[:, heads], k, v, kept) for heads, k, v, kept in fetched]
        return self.heads.to_tokens(torch.cat(parts, dim=1) if len(parts) > 1 else parts[0])


def _dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if not q.shape[1]:
        # A rank without heads still takes part in the backward pass's exchanges.
        return q + k.sum() + v.sum()
    return F.scaled_dot_product_attention(q, k, v)
