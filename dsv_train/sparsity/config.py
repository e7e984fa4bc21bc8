"""Which attention runs, and when and how far it turns sparse."""

from dataclasses import dataclass

from dsv_train.errors import UserError, check_choice, check_range


@dataclass(frozen=True)
class AttentionConfig:
    kind: str = "dsv"
    threshold: float = 0.2
    warmup_steps: int = 30
    density: float | None = None
    mass: float = 0.9
    min_density: float = 0.05
    max_density: float = 0.5
    dispatch: str = "auto"
    group_size: int = 128
    tile_size: int = 64
    probes: int = 8  # Pooled queries that stand for a group; 0 takes its centre query.
    keep_own: bool = True
    rank: int = 16
    predictor_lr: float = 3e-3
    observe_every: int = 16

    def __post_init__(self) -> None:
        check_choice("attention.kind", self.kind, ("dsv", "dense", "window"))
        check_range("attention.threshold", self.threshold, above=0)
        check_range("attention.warmup_steps", self.warmup_steps, least=0)
        if self.density is not None:
            check_range("attention.density", self.density, above=0, most=1)
        check_range("attention.mass", self.mass, above=0, most=1)
        check_range("attention.max_density", self.max_density, above=0, most=1)
        check_range("attention.min_density", self.min_density, least=0, most=1)
        if self.min_density > self.max_density:
            raise UserError(
                f"attention.min_density={self.min_density} is above attention.max_density="
                f"{self.max_density}. Lower the first or raise the second."
            )
        check_choice("attention.dispatch", self.dispatch, ("auto", "always"))
        check_choice("attention.group_size", self.group_size, (8, 16, 32, 64, 128))
        check_choice("attention.tile_size", self.tile_size, (1, 64, 128))
        check_choice("attention.probes", self.probes, (0, 1, 2, 4, 8))
        check_choice("attention.rank", self.rank, (8, 16, 32, 64))
        check_range("attention.predictor_lr", self.predictor_lr, above=0)
        check_range("attention.observe_every", self.observe_every, least=1)
        if self.kind == "window" and self.density is None:
            raise UserError(
                "attention.density=null needs a profile, which attention=window does not make. "
                "Give the window's share of the keys, as in attention.density=0.125."
            )
