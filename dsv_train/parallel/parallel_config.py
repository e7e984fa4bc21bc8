"""How the ranks share the model and the clips."""

from dataclasses import dataclass

from dsv_train.config_section import Section, ranged
from dsv_train.errors import UserError


@dataclass(frozen=True)
class ParallelConfig(Section):
    context: int = ranged(1, least=1)  # Ranks that share a clip.
    replicas: int = ranged(1, least=1)  # Copies of the weights, each sharded over its own ranks.
    head_ranks: int | None = None  # Of the context ranks; null lets the planner choose.
    # What one rank can send in a second; null measures.
    intra_node_gbytes: float | None = ranged(None, above=0)
    inter_node_gbytes: float | None = ranged(None, above=0)
    # For one block; null is a quarter of the GPU's.
    attention_memory_gb: float | None = ranged(None, above=0)
    rates: str | None = None  # A calibration file; null takes the one that ships.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head_ranks is not None:
            check_divides("parallel.head_ranks", self.head_ranks, self.context, "parallel.context")

    def attention_memory(self, gpu_bytes: float) -> float:
        """The bytes that one block's attention may take on a rank."""
        return self.attention_memory_gb * 1e9 if self.attention_memory_gb else gpu_bytes / 4


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def contexts_for(ranks: int, global_batch: int) -> list[int]:
    """The values of parallel.context that leave each data-parallel rank as many clips."""
    return [context for context in divisors(ranks) if global_batch % (ranks // context) == 0]


def check_layout(context: int, ranks: int, global_batch: int) -> None:
    valid = contexts_for(ranks, global_batch)
    if context in valid:
        return
    fix = f"Set parallel.context to one of: {', '.join(map(str, valid))}"
    if ranks % context == 0:
        raise UserError(
            f"trainer.global_batch={global_batch} cannot be shared among {ranks // context} "
            f"data-parallel ranks. {fix}, or trainer.global_batch to a multiple of "
            f"{ranks // context}."
        )
    more = f", or launch a multiple of {context} ranks with torchrun" if context > ranks else ""
    raise UserError(
        f"parallel.context={context} does not divide the number of ranks, which is {ranks}. "
        f"{fix}{more}."
    )


def check_divides(key: str, value: int, total: int, what: str) -> None:
    if value not in divisors(total):
        raise UserError(
            f"{key}={value} does not divide {what}, which is {total}. "
            f"Set it to one of: {', '.join(map(str, divisors(total)))}."
        )
