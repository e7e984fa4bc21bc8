"""The whole config. Each section's class gives its keys' types, defaults and legal ranges."""

from dataclasses import dataclass, field
from typing import Any, get_type_hints

from dsv_train.config_section import Section, without_empty_text
from dsv_train.configs import command_configs as commands
from dsv_train.configs import training_config as training
from dsv_train.data.data_config import DataConfig
from dsv_train.errors import UserError
from dsv_train.models.model_config import ModelConfig
from dsv_train.parallel.parallel_config import ParallelConfig
from dsv_train.sparsity.attention_config import AttentionConfig


@dataclass(frozen=True)
class Presets:
    """The presets that a config was composed from, so that a resume knows which ones are new."""

    model: str | None = None
    attention: str | None = None
    data: str | None = None
    recipe: str | None = None


@dataclass(frozen=True)
class Config:
    run: training.RunConfig = field(default_factory=training.RunConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    attention: AttentionConfig = field(default_factory=AttentionConfig)
    data: DataConfig = field(default_factory=DataConfig)
    trainer: training.TrainerConfig = field(default_factory=training.TrainerConfig)
    optimizer: training.OptimizerConfig = field(default_factory=training.OptimizerConfig)
    objective: training.ObjectiveConfig = field(default_factory=training.ObjectiveConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    checkpoint: training.CheckpointConfig = field(default_factory=training.CheckpointConfig)
    validation: training.ValidationConfig = field(default_factory=training.ValidationConfig)
    sample: commands.SampleConfig = field(default_factory=commands.SampleConfig)
    evaluate: commands.EvaluateConfig = field(default_factory=commands.EvaluateConfig)
    report: commands.ReportConfig = field(default_factory=commands.ReportConfig)
    export: commands.ExportConfig = field(default_factory=commands.ExportConfig)
    bench: commands.BenchConfig = field(default_factory=commands.BenchConfig)
    plan: commands.PlanConfig = field(default_factory=commands.PlanConfig)
    wandb: training.WandbConfig = field(default_factory=training.WandbConfig)
    presets: Presets = field(default_factory=Presets, compare=False)

    def __post_init__(self) -> None:
        if self.attention.kind == "dsv" and self.attention.rank > self.model.head_size:
            raise UserError(
                f"attention.rank={self.attention.rank} is above model.head_size="
                f"{self.model.head_size}, so it would save nothing. Lower attention.rank."
            )

    @property
    def frozen_steps(self) -> int:
        """The steps at the start of a run in which only the predictors learn."""
        return self.attention.warmup_steps if self.trainer.frozen_warmup else 0


def as_it_ran(saved: dict[str, Any]) -> dict[str, Any]:
    """A saved config, with the keys that format 1 lacks and whose defaults would misdescribe it."""
    if "presets" not in saved:  # Format 1 could hold empty text for a key that was not in use.
        saved = saved | {
            name: without_empty_text(section, saved[name])
            for name, section in get_type_hints(Config).items()
            if name in saved and issubclass(section, Section)
        }
    attention = {"summaries": False} | saved["attention"]
    preset = "dsv_paper" if attention.get("tile_size") == 1 else attention.get("kind")
    presets = saved.get("presets", {"attention": preset})
    objective = {"first_frame_share": 0.0} | saved.get("objective", {})
    return saved | {"attention": attention, "objective": objective, "presets": presets}


def saved_config(tree: dict[str, Any]) -> Config:
    """Keys that came with a later release have their defaults, and unknown ones are ignored."""
    tree, sections = as_it_ran(tree), {}
    for name, section in get_type_hints(Config).items():
        keys = {key: x for key, x in tree.get(name, {}).items() if key in section.__annotations__}
        if "patch" in keys:
            keys["patch"] = tuple(keys["patch"])
        sections[name] = section(**keys)
    return Config(**sections)
