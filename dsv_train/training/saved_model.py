"""The one reader of saved runs and exports: their stages, their cache and their model."""

import json
import math
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from dsv_train.attention.stages import Stages
from dsv_train.configs.command_configs import SampleConfig
from dsv_train.configs.schema import Config
from dsv_train.configs.training_config import TrainerConfig
from dsv_train.data import Batch, DataConfig, LatentCache
from dsv_train.data.cache.shards import digest
from dsv_train.data.cache.standalone import open_for_run
from dsv_train.data.data_config import Size
from dsv_train.data.encoders.codec import check_sizes, latent_shape
from dsv_train.data.loader import probe_batches
from dsv_train.errors import UserError
from dsv_train.parallel.mesh import Mesh
from dsv_train.peers import ALONE, Peers
from dsv_train.sparsity.attention_config import AttentionConfig
from dsv_train.sparsity.schedule import NO_LIMIT
from dsv_train.training.checkpoint import Checkpoint, open_checkpoint
from dsv_train.training.checkpoint.exported import Export, exports_in
from dsv_train.training.checkpoint.loading import take_base
from dsv_train.training.memory.memory_checks import check_frozen_base
from dsv_train.training.model_building import DataShape, trained_parameters
from dsv_train.training.trainer import Runner, build_runner

Source = Checkpoint | Export
MODEL_PARTS = ("model", "ema", "predictors", "fixed")


@dataclass(frozen=True)
class SampledShape:
    latent_channels: int
    text_dim: int
    shapes: list[tuple[int, int, int]]


def open_saved(
    name: str | Path,
    refusal: str,
    holds: ExitStack,
    parts: Collection[str] = MODEL_PARTS,
    peers: Peers = ALONE,
) -> Checkpoint:
    """A checkpoint, or a run's newest valid one. A live run keeps it until `holds` is closed.

    refusal: the first sentence of any error. parts: those that are verified.
    """
    try:
        return open_checkpoint(Path(name).expanduser(), parts, peers, holds)
    except (UserError, OSError) as error:
        raise UserError(f"{refusal} {error}") from None


def open_source(key: str, name: str, holds: ExitStack, peers: Peers) -> Source:
    """As `open_saved`, but it may also be an export."""
    path = Path(name).expanduser()
    if exports := peers.first(lambda: exports_in(path)):
        return Export(exports[0])
    return open_saved(path, f"{key}={path} has no model to sample.", holds, peers=peers)


def cache_folder(run_dir: Path, saved: Config) -> Path:
    """A cache inside the run's folder moves with it."""
    cache = Path(str(saved.data.cache))
    if cache.is_relative_to(saved.run.dir):
        return run_dir / cache.relative_to(saved.run.dir)
    return cache.expanduser()


def longest_clip(run_dir: Path, checkpoint: Checkpoint) -> tuple[LatentCache, Batch]:
    """The run's cache, and one of its longest training clips."""
    folder = cache_folder(run_dir, checkpoint.config)
    if not folder.is_dir():
        raise UserError(f"The run's latent cache, {folder}, does not exist.")
    cache = open_for_run(folder, checkpoint.data)
    for part in ("codec", "text_encoder"):
        if cache.description[part]["id"] != checkpoint.data[part]["id"]:
            raise UserError(f"The cache {folder} has been rebuilt with other encoders.")
    return cache, probe_batches(cache, 1)[0]


def load_as_trained(checkpoint: Checkpoint, clip: Batch, device: torch.device) -> Runner:
    """The training weights and the saved stages, whatever would be faster on this machine."""
    _, channels, t, h, w = clip.latents.shape
    sample, attention = SampleConfig(weights="model"), AttentionConfig(dispatch="always")
    shape = SampledShape(channels, clip.text.shape[2], [(t, h, w)])
    trainer = TrainerConfig(offload_weights=checkpoint.config.trainer.offload_weights)
    config = Config(sample=sample, attention=attention, trainer=trainer)
    return load_trained(config, checkpoint, shape, Mesh(device), keep_stages=True)


def saved_stages(source: Source) -> Stages:
    """The stages and budgets as they were saved, for the run's longest clips on any machine."""
    config, shape = source.config, sampled_shape(SampleConfig(), source).shapes[0]
    limits = {math.prod(config.model.token_grid(shape)): NO_LIMIT}
    stages = Stages(config.attention, config.model.blocks, config.model.heads, limits)
    stages.load_json(source.state["blocks"], source.state["guard"])
    return stages


def sampled_size(config: SampleConfig, source: Source) -> Size:
    largest = Size(*max(source.data["buckets"], key=math.prod))
    return Size(*(getattr(config, key) or value for key, value in largest._asdict().items()))


def sampled_shape(config: SampleConfig, source: Source) -> SampledShape:
    codec, model, size = source.data["codec"], source.config.model, sampled_size(config, source)
    try:
        check_sizes(DataConfig(**size._asdict()), codec, model.patch)
    except UserError as error:
        raise UserError(str(error).replace("data.", "sample.")) from None
    shape = latent_shape(codec, size)
    try:
        model.token_grid(shape)
    except UserError:
        raise UserError(
            f"The model's learned positions cover {model.max_positions} tokens along an axis, too "
            f"few for {size}. Lower sample.frames, sample.height or sample.width."
        ) from None
    return SampledShape(codec["channels"], source.data["text_encoder"]["dim"], [shape])


def load_trained(
    config: Config, source: Source, shape: SampledShape, mesh: Mesh, keep_stages: bool = False
) -> Runner:
    """The source's model and stages. `config` gives the layout, and may ask for other attention.

    It may also say where model.pretrained is now.
    keep_stages: what trained dense stays dense, whatever `config` asks for.
    """
    saved = source.config
    check_frozen_base(config.trainer, saved.model)
    if saved.model.pretrained not in (None, str(source.path)):
        saved = with_base(source, config.model.pretrained)
    attention = sampling_attention(config.attention, saved.attention)
    runner = build_for_sampling(replace(saved, attention=attention), config, shape, mesh)
    take_base(runner.model, source)
    source.load(weight_part(config.sample, source), trained_parameters(runner.model))
    stages, observer = runner.attention.stages, runner.attention.observer
    if observer is not None:
        observer.projections = [x.to(mesh.device, copy=True) for x in source.projections()]
        stages.load_json(source.state["blocks"], source.state["guard"])
    asked = config.attention
    if keep_stages or (asked.kind == "dsv" and asked.density is None and asked.dispatch == "auto"):
        stages.restore(source.step, source.state["blocks"])
    else:
        stages.advance(source.step + 1)
    return runner


def build_for_sampling(saved: Config, asked: Config, shape: DataShape, mesh: Mesh) -> Runner:
    """With its first weights. `asked` gives the layout, precision, offloading and compilation."""
    passes = replace(
        saved.trainer,
        global_batch=mesh.data_ranks,
        micro_batch=1,
        recompute="none",
        offload_activations=False,
        offload_weights=asked.trainer.offload_weights,
        fp8_base=asked.trainer.fp8_base,
        cuda_graphs=False,
        precision=asked.trainer.precision,
        compile=asked.trainer.compile,
    )
    ours = replace(saved, trainer=passes, parallel=asked.parallel)
    return build_runner(ours, mesh, shape, backward=False)


def with_base(source: Source, asked: str | None) -> Config:
    """Its config, with model.pretrained as asked for, or else where it was in training."""
    # The saved name may be relative to another working directory.
    folder = source.state.get("pretrained", {}).get("folder")
    named = source.state["config"]["model"].get("pretrained")
    pretrained = asked or (folder if folder and Path(folder).is_dir() else named)
    return replace(source.config, model=replace(source.config.model, pretrained=pretrained))


def sampling_attention(asked: AttentionConfig, trained: AttentionConfig) -> AttentionConfig:
    """As trained, but for a kind, density, dispatch or summaries that were asked for."""
    as_trained = asked.summaries is None and asked.kind in ("dsv", trained.kind)
    summaries = trained.summaries if as_trained else asked.summaries
    if asked.kind != "dsv":
        return replace(asked, warmup_steps=0, summaries=summaries)
    if asked.density is not None and trained.kind == "dense":
        raise UserError(
            f"attention.density={asked.density} needs predictors, and this model was trained with "
            "attention=dense. Leave it out, or add attention=pooled or attention=window."
        )
    dispatch = "always" if asked.dispatch == "always" else trained.dispatch
    density = asked.density or trained.density
    return replace(trained, density=density, dispatch=dispatch, summaries=summaries)


def weight_part(config: SampleConfig, source: Source) -> str:
    """A run that kept no average has only its training weights, and an export has one set."""
    return config.weights if config.weights in source.parts else source.parts[0]


def content_id(source: Source, config: SampleConfig) -> str:
    """Changes with any byte that sampling reads from the source."""
    sums = source.checksums(weight_part(config, source), "predictors", "fixed")
    return digest(json.dumps(source.state, sort_keys=True), *sums)
