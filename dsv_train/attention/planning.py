"""Keeps each block's context-parallel plan in step with its budgets."""

import math
from typing import Any

import numpy as np

from dsv_train.attention.context import ContextAttention
from dsv_train.models.config import ModelConfig
from dsv_train.parallel.config import ParallelConfig
from dsv_train.parallel.exchange import Link
from dsv_train.parallel.mesh import Mesh
from dsv_train.parallel.plan import Plan, assign_heads, splits_by_sequence


class Planning:
    def __init__(self, config: ParallelConfig, model: ModelConfig, mesh: Mesh) -> None:
        self.config, self.model, self.mesh = config, model, mesh
        self.links = [Link(mesh.context) for _ in range(model.blocks)]

    def attention(self, block: int, tokens: int, counts: np.ndarray | None) -> ContextAttention:
        """counts: the tiles that each head keeps; None if the block runs dense."""
        ranks = self.mesh.context.size
        head_ranks = self.config.head_ranks or math.gcd(ranks, self.model.heads)
        if not splits_by_sequence(tokens, ranks):
            head_ranks = ranks
        costs = [1] * self.model.heads if counts is None else counts.tolist()
        plan = Plan(head_ranks, ranks // head_ranks, assign_heads(costs, head_ranks))
        return ContextAttention(self.links[block], plan, tokens, self.mesh.device)

    def to_json(self) -> dict[str, Any]:
        return {"ranks": self.mesh.context.size}

    def load_json(self, saved: dict[str, Any] | None) -> None:
        """Starts afresh if `saved` is None, or comes from another layout."""
