"""`dsv evaluate`: score a folder of samples against real videos and against their captions."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from dsv_train.configs.load import read_config
from dsv_train.configs.schema import Config
from dsv_train.data import DataConfig, read_dataset
from dsv_train.data.builtin import builtin_folder
from dsv_train.data.cache.inventory import read_records
from dsv_train.data.cache.standalone import RATE, choose_index
from dsv_train.data.manifests.records import Record
from dsv_train.errors import UserError
from dsv_train.evaluation.scores import score
from dsv_train.parallel.process import has_gpu
from dsv_train.reporting.files import SCORES, Output
from dsv_train.sampling.ownership import origins_of
from dsv_train.sampling.sample_folder import read_manifest, read_record
from dsv_train.training.saved_model import cache_folder

logger = logging.getLogger(__name__)

_MARKS = (b'{\n  "samples": ', b'\n  "reference": ')  # By which a file of scores is known as ours.


def run(config: Config) -> None:
    asked, run_dir = config.evaluate, Path(config.run.dir)
    folder = Path(asked.samples or config.sample.dir or run_dir / "samples").expanduser()
    try:
        samples = _read_samples(folder)
    except UserError as error:
        raise UserError(
            f"evaluate.samples={folder} cannot be scored. {error} `dsv sample` makes such a folder."
        ) from error
    needs_reference = bool(asked.i3d or asked.extractor)
    data = _real_data(config) if needs_reference else replace(config.data, path=None, datasets=[])
    reference = _read_reference(data) if needs_reference else []
    output = Output("evaluate.output", Path(asked.output or run_dir / SCORES).expanduser(), _MARKS)
    output.check()

    device = torch.device("cuda:0" if has_gpu() else "cpu")
    try:
        scores = score(asked, samples, reference, data, device)
    except torch.OutOfMemoryError:
        raise UserError(
            "The GPU ran out of memory. Choose a free one with CUDA_VISIBLE_DEVICES, or set that "
            "to nothing to score on the CPU."
        ) from None
    inputs = {"samples": str(folder), "reference": data.source, "origins": origins_of(samples)}
    text = json.dumps(inputs | scores, indent=2)
    print(text)
    output.write(f"{text}\n")
    logger.info("The scores are in %s.", output.path)


def _read_samples(folder: Path) -> Sequence[Record]:
    """Our own manifest gives prompts exactly, with no limit on their length."""
    if folder.is_dir() and read_record(folder) and (prompts := read_manifest(folder)):
        return [Record(folder.absolute(), name, prompt) for name, prompt in prompts.items()]
    return read_dataset(folder)


def _real_data(config: Config) -> DataConfig:
    """It names the real videos, and says how to read them."""
    run_dir = Path(config.run.dir)
    trained = read_config(run_dir / "config.yaml") if (run_dir / "config.yaml").is_file() else None
    # At another rate than the model learned, the distance would measure the speed of motion.
    fps = config.data.fps or (_trained_fps(run_dir, trained) if trained else None)
    if config.evaluate.reference:
        return replace(config.data, path=config.evaluate.reference, datasets=[], fps=fps)
    if config.data.source:
        return replace(config.data, fps=fps)
    if trained:
        if trained.data.source:
            return replace(trained.data, fps=fps)
        builtin = builtin_folder(
            cache_folder(run_dir, trained), trained.data.sizes, trained.data.fps
        )
        if builtin.is_dir():
            return replace(trained.data, path=str(builtin), fps=fps)
    raise UserError(
        f"evaluate.reference is not set, and run.dir={run_dir} names no dataset to take instead. "
        "Set it to a folder or manifest of real videos."
    )


def _trained_fps(run_dir: Path, trained: Config) -> float | None:
    index = choose_index(cache_folder(run_dir, trained), trained.data)
    resampled_to = index.description["settings"].get(RATE) if index else trained.data.default_fps
    return trained.data.fps or resampled_to


def _read_reference(data: DataConfig) -> Sequence[Record]:
    try:
        parts = [read_records(dataset.config) for dataset in data.mixture if dataset.is_used]
    except UserError as error:
        raise UserError(f"evaluate.reference={data.source} cannot be used. {error}") from error
    return parts[0] if len(parts) == 1 else [record for part in parts for record in part]
