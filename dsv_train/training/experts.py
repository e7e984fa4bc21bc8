"""A run trains one of a pipeline's two experts. Sampling needs the other one too."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from dsv_train.configs.schema import Config
from dsv_train.errors import UserError
from dsv_train.models.pretrained import Pretrained
from dsv_train.parallel.mesh import Mesh
from dsv_train.peers import Peers
from dsv_train.sparsity.attention_config import AttentionConfig
from dsv_train.training import saved_model
from dsv_train.training.checkpoint.exported import Export, exports_in
from dsv_train.training.model_building import DataShape
from dsv_train.training.saved_model import SampledShape, Source
from dsv_train.training.trainer import Runner

logger = logging.getLogger(__name__)


def open_other(config: Config, source: Source, holds: ExitStack, peers: Peers) -> Source | None:
    """The trained expert that `sample.other_expert` names, or that was exported beside `source`."""
    sample = config.sample
    name = sample.other_expert or sample.source or config.run.dir
    exports = peers.first(lambda: exports_in(Path(name).expanduser()))
    if len(exports) > 1:
        other: Source = Export(Path(name).expanduser() / source.config.model.other_expert().part)
    elif sample.other_expert is not None:
        other = saved_model.open_source("sample.other_expert", name, holds, peers)
    else:
        return None
    check_pair(source, other)
    return other


def check_pair(first: Source, second: Source) -> None:
    def pipeline(source: Source) -> tuple[object, ...]:
        model, data = source.config.model, source.data
        return model.boundary, model.patch, data["codec"]["channels"], bool(data.get("first_frame"))

    experts = [source.config.model.expert for source in (first, second)]
    if None in experts or experts[0] == experts[1] or pipeline(first) != pipeline(second):
        raise UserError(
            f"{first.path} and {second.path} are not the two experts of one pipeline. Name one "
            "run with model.expert=high_noise and one with model.expert=low_noise, both from the "
            "same model.pretrained."
        )


def load_other(
    config: Config, source: Source, other: Source | None, shape: SampledShape, mesh: Mesh
) -> Runner | None:
    """None for a model that is not an expert."""
    if other is not None:
        return saved_model.load_trained(config, other, shape, mesh)
    if source.config.model.expert is None:
        return None
    logger.info("The other expert is the pretrained one. sample.other_expert names a trained one.")
    saved = saved_model.with_base(source, config.model.pretrained)
    return pretrained_other(saved, config, shape, mesh)


def pretrained_other(trained: Config, asked: Config, shape: DataShape, mesh: Mesh) -> Runner:
    """It has no predictors, so it is dense unless `asked` has an attention that needs none."""
    model = trained.model.other_expert()
    if not Pretrained(model).is_part:
        raise UserError(
            f"model.pretrained={model.pretrained} has no {model.expert} expert in a {model.part} "
            "folder. To sample, set sample.other_expert to a run or an export of that expert."
        )
    attention = asked.attention if asked.attention.kind != "dsv" else AttentionConfig(kind="dense")
    other = replace(trained, model=model, attention=replace(attention, warmup_steps=0))
    runner = saved_model.build_for_sampling(other, asked, shape, mesh)
    runner.attention.stages.advance(1)
    return runner
