"""`dsv bench`: will sparsity pay for this model and clip size, on this machine?"""

import logging
import os
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import torch

from dsv_train.bench.results import TITLES, Result, table, write_report
from dsv_train.bench.run_selections import selections_of_run
from dsv_train.bench.steps import plain_trainer, time_dispatch, time_sampling, time_steps
from dsv_train.bench.whole_attention import time_attention, time_selection_of_run
from dsv_train.configs.schema import Config
from dsv_train.errors import UserError, writing_to
from dsv_train.parallel.process import has_gpu
from dsv_train.training.memory.memory_checks import check_memory_settings
from dsv_train.training.trainer import compute_dtype

logger = logging.getLogger(__name__)

_PARTS = {
    "attention": time_attention,
    "step": time_steps,
    "auto": time_dispatch,
    "sample": time_sampling,
}


def run(config: Config) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("dsv bench times one device. Run it without torchrun, or on one rank.")
    device = torch.device("cuda:0" if has_gpu() else "cpu")
    check_memory_settings(config, device)
    folder = Path(config.bench.dir).expanduser()
    with writing_to("bench.dir", folder):
        folder.mkdir(parents=True, exist_ok=True)

    setup = _setup(config, device)
    results: list[Result] = []
    try:
        for case, measure in _cases(config, device):
            logger.info("%s.", case)
            try:
                results.extend(measure)
            except torch.OutOfMemoryError:
                setup[f"out of memory: {case}"] = "lower bench.blocks, or set trainer.recompute=all"
    finally:
        # What was measured is worth keeping, even after Ctrl-C.
        if results:
            write_report(folder, setup, results)
    if not results:
        raise UserError("Every case ran out of memory. Lower bench.tokens or bench.blocks.")
    print(table(setup, results))
    logger.info("The table, its JSON and a plot are in %s.", folder)


def _cases(config: Config, device: torch.device) -> Iterator[tuple[str, Iterator[Result]]]:
    bench = config.bench
    if bench.run is not None:
        trained = selections_of_run(Path(bench.run).expanduser(), device)
        yield TITLES["trained"], time_selection_of_run(*trained)
    for part in dict.fromkeys(bench.parts):
        for tokens in bench.tokens or [32_768 if device.type == "cuda" else 4096]:
            # Or the blocks would be compiled for any length, which a run on one length is not.
            torch.compiler.reset()
            yield f"{TITLES[part]}, {tokens:,} tokens", _PARTS[part](config, tokens, device)


def _setup(config: Config, device: torch.device) -> dict[str, str]:
    model, attention, trainer = config.model, config.attention, config.trainer
    dtype = str(compute_dtype(trainer.precision, device)).removeprefix("torch.")
    dtype += " with fp8 products" * (trainer.precision == "fp8")
    on_gpu = device.type == "cuda"
    setup = {
        "device": torch.cuda.get_device_name(device) if on_gpu else "CPU",
        "software": f"torch {torch.__version__}"
        + (f", Triton {version('triton')}" if on_gpu else ""),
        "model": f"{model.heads} heads of {model.head_size}, {dtype}",
        "selection": f"groups of {attention.group_size}, tiles of {attention.tile_size}",
        "steps": f"one clip through {min(config.bench.blocks or model.blocks, model.blocks)} of "
        f"{model.blocks} blocks, compile={trainer.compile}, recompute={trainer.recompute}",
    }
    if trainer.recompute == "auto" and (config.bench.blocks or model.blocks) < model.blocks:
        setup["steps"] += (
            f" as in the whole model on {config.plan.gpus} x {config.plan.memory_gb:g} GB with "
            f"parallel.context={config.parallel.context}"
        )
    if (plain := plain_trainer(trainer)) != trainer:
        setup["plain"] = f"dense attention without fp8, with recompute={plain.recompute}"
    return setup
