"""How the ranks share the model and the clips."""

from dataclasses import dataclass

from dsv_train.errors import UserError, check_range


@dataclass(frozen=True)
class ParallelConfig:
    context: int = 1  # Ranks that share a clip.
    replicas: int = 1  # Copies of the weights; each is sharded over its part of the ranks.
    head_ranks: int | None = None  # Of the context ranks; null lets the planner choose.
    intra_node_gbytes: float | None = None  # What one rank can send in a second; null measures.
    inter_node_gbytes: float | None = None
    attention_memory_gb: float | None = None  # For one block; null is a quarter of the GPU's.
    rates: str | None = None  # A calibration file; null takes the one that ships.

    def __post_init__(self) -> None:
        check_range("parallel.context", self.context, least=1)
        check_range("parallel.replicas", self.replicas, least=1)
        for name in ("intra_node_gbytes", "inter_node_gbytes", "attention_memory_gb"):
            if getattr(self, name) is not None:
                check_range(f"parallel.{name}", getattr(self, name), above=0)
        if self.head_ranks is not None:
            check_divides("parallel.head_ranks", self.head_ranks, self.context, "parallel.context")

    def attention_memory(self, gpu_bytes: float) -> float:
        """The bytes that one block's attention may take on a rank."""
        return self.attention_memory_gb * 1e9 if self.attention_memory_gb else gpu_bytes / 4


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def check_divides(key: str, value: int, total: int, what: str) -> None:
    if value not in divisors(total):
        raise UserError(
            f"{key}={value} does not divide {what}, which is {total}. "
            f"Set it to one of: {', '.join(map(str, divisors(total)))}."
        )
