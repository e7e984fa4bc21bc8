"""Which attention runs, and when and how far it turns sparse."""

from dataclasses import dataclass

from dsv_train.config_section import Section, one_of, ranged
from dsv_train.errors import UserError

# The mean density where neither the user nor the loss guard sets one.
UNSTEERED_DENSITY = 0.2
# A block's indices are as wide as its largest budget, so this bounds their memory.
_MOST_OVER_MEAN = 4
# The paper has no upper bound. But a head that needs most keys computes little more than a mean.
_MASS_BOUNDS = 0.05, 0.2
_POOLED_GAIN = 1.4


@dataclass(frozen=True)
class AttentionConfig(Section):
    kind: str = one_of("dsv", ("dsv", "dense", "window", "pooled"))
    # A cosine of 0.7: the predictor explains half of the scores' variance.
    threshold: float = ranged(0.3, above=0)
    warmup_steps: int = ranged(30, least=0)
    density: float | None = ranged(None, above=0, most=1)  # The mean over blocks and heads.
    summaries: bool | None = None  # None: on, unless a saved run had them off.
    # Gives each head the keys that hold this share of its attention.
    mass: float | None = ranged(None, above=0, most=1)
    min_density: float | None = ranged(None, least=0, most=1)  # Both bound each head's density.
    max_density: float | None = ranged(None, above=0, most=1)
    dispatch: str = one_of("auto", ("auto", "always"))
    group_size: int = one_of(128, (8, 16, 32, 64, 128))
    tile_size: int = one_of(64, (1, 64, 128))
    # Pooled queries that stand for a group; 0 takes its centre query.
    probes: int = one_of(8, (0, 1, 2, 4, 8))
    keep_own: bool = True
    # The share of the keys that a group keeps for being nearest.
    near_density: float = ranged(0.03125, least=0, below=1)
    rank: int = one_of(32, (8, 16, 32, 64))
    predictor_lr: float = ranged(3e-3, above=0)
    predictor_objective: str = one_of("cosine", ("cosine", "kl"))
    predictor_start: str = one_of("random", ("random", "factorised"))
    observe_every: int = ranged(16, least=1)
    guard: str = one_of("steer", ("none", "watch", "steer"))
    # The share by which sparse attention may raise the loss.
    tolerance: float = ranged(0.005, above=0, below=1)
    # The share of the tolerance that is kept in reserve.
    guard_margin: float = ranged(0.0, least=0, below=1)
    guard_min_density: float = ranged(0.125, least=0.001, below=1)
    # How heads share a mean density.
    guard_budgets: str = one_of("harm", ("harm", "equal", "mass"))
    guard_clips: int = ranged(4, least=1)
    guard_every: int = ranged(50, least=1)  # At the least: checks are spaced to cost little.

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.min_density or 0) > (self.max_density or 1):
            raise UserError(
                f"attention.min_density={self.min_density} is above attention.max_density="
                f"{self.max_density}. Lower the first or raise the second."
            )
        if self.kind in ("window", "pooled") and self.density is None:
            raise UserError(
                f"attention.density=null needs a profile, which attention={self.kind} does not "
                "make. Give its share of the keys, as in attention.density=0.125."
            )
        if self.kind == "pooled" and self.tile_size == 1:
            raise UserError(
                "attention.tile_size=1 leaves attention=pooled nothing to pool. Set it to 64."
            )

    @property
    def is_steered(self) -> bool:
        """Whether the loss guard sets the density."""
        by_mass = self.mass is not None and self.guard_budgets == "harm"
        return self.kind == "dsv" and self.guard == "steer" and self.density is None and not by_mass

    @property
    def summarises(self) -> bool:
        """Whether skipped tiles are summarised. A single key would be its own summary."""
        return self.summaries is not False and self.tile_size > 1

    @property
    def probe_gain(self) -> float:
        """The factor on a probe's logits: a mean of queries attends more evenly than each of them.

        The KL loss learns it. Runs without summaries keep the selection that they trained with.
        """
        pooled = self.probes > 0 and self.predictor_objective == "cosine"
        return _POOLED_GAIN if self.summarises and pooled else 1.0

    @property
    def measures_harm(self) -> bool:
        return self.summarises or self.guard_budgets == "harm"

    @property
    def mean_density(self) -> float | None:
        """None if each head's density follows from `mass`."""
        if self.density is None and self.mass is None:
            return min(max(UNSTEERED_DENSITY, self.min_density or 0), self.max_density or 1)
        return self.density

    @property
    def least_tiles(self) -> int:
        return -(-self.group_size // self.tile_size) if self.keep_own else 1

    @property
    def mass_bounds(self) -> tuple[float, float]:
        """On each head's density, where that follows from the mass."""
        least, most = _MASS_BOUNDS
        most = self.max_density or max(most, self.min_density or 0)
        return min(least, most) if self.min_density is None else self.min_density, most

    @property
    def most_density(self) -> float:
        """That any head can get."""
        if (mean := self.mean_density) is None:
            return self.mass_bounds[1]
        return self.bounds_about(mean)[1] if self.guard_budgets == "harm" else mean

    def bounds_about(self, mean: float) -> tuple[float, float]:
        """On each head's density, where heads share this mean by harm. The mean overrules both."""
        least = 1 / 128 if self.min_density is None else self.min_density
        most = self.max_density or min(1, _MOST_OVER_MEAN * mean)
        return min(least, mean), max(most, mean)


def usual_rank(head_size: int) -> int:
    """The predictor's rank unless one is given. A full-rank predictor would save nothing."""
    return next(rank for rank in (AttentionConfig.rank, 16, 8) if 2 * rank <= max(16, head_size))
