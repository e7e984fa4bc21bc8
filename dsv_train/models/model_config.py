"""Which model is trained, and its shape."""

from dataclasses import dataclass, field, replace

from dsv_train.config_section import Section, one_of, ranged
from dsv_train.errors import UserError
from dsv_train.models.families import KINDS, PRESETS

HEAD_SIZES = (16, 32, 64, 96, 128, 256)
# The part of a diffusers pipeline that holds each of two experts.
EXPERT_PARTS = {"high_noise": "transformer", "low_noise": "transformer_2"}


@dataclass(frozen=True)
class ModelConfig(Section):
    blocks: int = ranged(4, least=1)
    heads: int = ranged(4, least=1)
    head_size: int = one_of(32, HEAD_SIZES)
    mlp_size: int = ranged(256, least=1)
    patch: tuple[int, int, int] = (1, 2, 2)  # Latent cells in a token: time, height, width.
    positions: str = one_of("rope", ("rope", "learned"))
    max_positions: int = ranged(256, least=1)  # Tokens along one axis that learned positions cover.
    kind: str = one_of("dit", ("dit", *KINDS))
    pretrained: str | None = None  # A diffusers folder or hub name, which sets the shape.
    lora_rank: int = ranged(0, least=0)  # 0 trains every weight.
    lora_alpha: float | None = ranged(None, above=0)  # None: the rank, for a scale of 1.
    # Parts of the names of the layers that get adapters. Empty: all of them.
    lora_layers: list[str] = field(default_factory=list, hash=False)
    expert: str | None = one_of(None, EXPERT_PARTS)  # Which of two transformers is trained.
    # The high-noise expert takes the times from here to 1.
    boundary: float | None = ranged(None, above=0, below=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.patch) != 3 or not all(type(n) is int and n >= 1 for n in self.patch):
            raise UserError(
                f"model.patch={list(self.patch)} is not a patch size. Give three positive whole "
                "numbers for time, height and width, as in model.patch=[1,2,2]."
            )
        if self.kind != "dit" and not self.pretrained:
            raise UserError(
                f"model.pretrained is not set, and model={self.kind} starts from it. Name a "
                "diffusers pipeline, as a folder or on the Hub, or leave the key out."
            )
        if self.kind == "dit" and (self.pretrained is not None or self.lora_rank):
            raise UserError(
                f"model.{'lora_rank' if self.lora_rank else 'pretrained'} needs {PRESETS}. To "
                "start our own DiT from a run's weights, set checkpoint.start_from instead."
            )

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    @property
    def lora_scale(self) -> float:
        """The factor on each adapter's B @ A."""
        return self.lora_alpha / self.lora_rank if self.lora_alpha else 1.0

    @property
    def part(self) -> str:
        """Its folder in a diffusers pipeline."""
        return EXPERT_PARTS[self.expert or "high_noise"]

    @property
    def times(self) -> tuple[float, float]:
        """The range of timesteps that it serves. 1 is pure noise."""
        if self.boundary is None:
            return 0.0, 1.0
        return (0.0, self.boundary) if self.expert == "low_noise" else (self.boundary, 1.0)

    def other_expert(self) -> "ModelConfig":
        """The pipeline's other transformer, as it was pretrained."""
        expert = "high_noise" if self.expert == "low_noise" else "low_noise"
        return replace(self, expert=expert, lora_rank=0)

    def token_grid(self, latent_shape: tuple[int, ...]) -> tuple[int, int, int]:
        """Tokens along time, height and width for latents of this (T, H, W)."""
        if any(size % patch for size, patch in zip(latent_shape, self.patch, strict=True)):
            raise UserError(
                f"model.patch={list(self.patch)} does not divide the latents' shape "
                f"{list(latent_shape)}. Change it, or data.frames, data.height and data.width."
            )
        t, h, w = (size // patch for size, patch in zip(latent_shape, self.patch, strict=True))
        if self.positions == "learned" and max(t, h, w) > self.max_positions:
            raise UserError(
                f"model.max_positions={self.max_positions} does not cover a grid of {t}x{h}x{w} "
                f"tokens. Set model.max_positions={max(t, h, w)} or model.positions=rope."
            )
        return t, h, w
