"""The sections of the config that steer a training run."""

from dataclasses import dataclass, field

from dsv_train.config_section import Section, one_of, ranged
from dsv_train.errors import UserError, check_choice

# Of one block, from the fastest.
RECOMPUTE_MODES = ("none", "keep_outputs", "keep_attention", "all")
# The default shifts. The layout of a clip in pixels is settled only at very high noise.
PIXEL_SHIFT, LATENT_SHIFT = 12.0, 1.0


@dataclass(frozen=True)
class RunConfig(Section):
    dir: str = "runs/default"
    seed: int = ranged(0, least=0, below=2**63)
    tensorboard: bool = False


@dataclass(frozen=True)
class TrainerConfig(Section):
    steps: int = ranged(150, least=1)
    global_batch: int = ranged(2, least=1)
    micro_batch: int = ranged(2, least=1)
    precision: str = one_of("auto", ("auto", "bf16", "fp32", "fp8"))
    recompute: str = one_of("none", ("auto", *RECOMPUTE_MODES))
    offload_activations: bool = False  # What recomputation keeps waits in host memory.
    offload_weights: bool = False  # So do the frozen weights of a LoRA run's blocks.
    fp8_base: bool = False  # Those weights are stored in fp8.
    compile: bool = False
    cuda_graphs: bool = False  # On one GPU. A CPU ignores it.
    ema_decay: float = ranged(0.999, least=0, below=1)  # 0 keeps no EMA.
    deterministic: bool = False  # A CPU always is.
    max_hours: float | None = ranged(None, above=0)  # For each launch, which then saves and stops.
    max_skipped_steps: int = ranged(10, least=0)  # In a row, for a non-finite loss or gradient.
    frozen_warmup: bool = False  # Only the predictors learn during attention.warmup_steps.
    peak_tflops: float | None = ranged(None, above=0)  # Of one device. None: by the GPU's name.
    profile_steps: list[int] = ranged([], least=1)  # Each gets a torch.profiler trace.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.offload_activations and self.recompute == "none":
            raise UserError(
                "trainer.offload_activations=true moves what recomputation keeps, and "
                "trainer.recompute is none. Set trainer.recompute=keep_attention."
            )
        if self.cuda_graphs and (self.offload_activations or self.offload_weights):
            raise UserError(
                "trainer.cuda_graphs=true cannot record the transfers of offloading. "
                "Set trainer.cuda_graphs=false."
            )
        if self.fp8_base and self.precision == "fp8":
            raise UserError(
                "trainer.fp8_base=true multiplies in bf16, so it excludes trainer.precision=fp8. "
                "Set trainer.precision=bf16, or use trainer.offload_weights=true in its place."
            )


@dataclass(frozen=True)
class OptimizerConfig(Section):
    kind: str = one_of("adamw", ("adamw", "adamw8bit", "muon"))
    lr: float = ranged(1.5e-3, above=0)
    schedule: str = one_of("constant", ("constant", "cosine", "linear"))
    warmup_steps: int = ranged(10, least=0)
    final_lr_ratio: float = ranged(0.1, least=0, most=1)
    beta1: float = ranged(0.9, least=0, below=1)
    beta2: float = ranged(0.95, least=0, below=1)
    weight_decay: float = ranged(0.01, least=0)
    max_grad_norm: float = ranged(1.0, least=0)  # 0 does not clip.


@dataclass(frozen=True)
class ObjectiveConfig(Section):
    logit_mean: float = ranged(0.0)
    logit_std: float = ranged(1.0, least=0)
    shift: float | None = ranged(1.0, above=0)  # None: as the run had it, or else by the codec.
    caption_dropout: float = ranged(0.1, least=0, most=1)
    # The share of the clips whose first frame is given without noise.
    first_frame_share: float = ranged(0.0, least=0, most=1)


@dataclass(frozen=True)
class CheckpointConfig(Section):
    every: int = ranged(50, least=0)
    keep: int = ranged(2, least=2)
    keep_adapters: bool = True  # Of a LoRA run's every checkpoint, in <run.dir>/adapters.
    milestones: list[int] = ranged([], least=1)  # Steps to save and never delete.
    start_from: str | None = None  # A run, a checkpoint or a LoRA, while run.dir has no checkpoint.
    carry: str = one_of("weights", ("weights", "ema", "all"))  # What is taken from it.


@dataclass(frozen=True)
class ValidationConfig(Section):
    every: int = ranged(50, least=0)
    clips: int = ranged(16, least=1)
    videos: int | None = ranged(None, least=0)  # None: one for each of the user's prompts, or two.
    videos_every: int = ranged(1000, least=1)  # Also before the first step and after the last.
    images: list[str] = field(default_factory=list)  # A first frame for each of those prompts.

    @property
    def makes_videos(self) -> bool:
        return self.every > 0 and self.videos != 0


@dataclass(frozen=True)
class WandbConfig:
    mode: str = "online"
    project: str = "dsv_train"
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    tags: list[str] = field(default_factory=list)
    notes: str | None = None

    def __post_init__(self) -> None:
        check_choice("wandb.mode", self.mode, ("online", "offline", "disabled"))
        # wandb would refuse the whole run for one such tag.
        if wrong := [tag for tag in self.tags if not 0 < len(str(tag)) <= 64]:
            raise UserError(f"wandb.tags holds {wrong[0]!r}. Give each tag 1 to 64 characters.")
