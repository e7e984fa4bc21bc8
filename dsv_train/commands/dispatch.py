"""Runs a command once, on all ranks or for each config of a sweep, or prints its config."""

import gc
import importlib
import json
import logging
import os
import shlex
import sys
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from types import ModuleType

import yaml

from dsv_train.configs.command_line import CommandLine, flags_help, parse_command_line, runs_of
from dsv_train.configs.composition import Files
from dsv_train.configs.key_values import SECTIONS, TYPES, unknown_key
from dsv_train.configs.load import config_of
from dsv_train.configs.saved_settings import config_text
from dsv_train.configs.schema import Config
from dsv_train.errors import UserError

logger = logging.getLogger(__name__)

_ON_ALL_RANKS = ("train", "prepare", "sample")
# The key that says where a command writes. If it is null, that is in run.dir.
_OUTPUTS = {
    "train": "run.dir",
    "sample": "sample.dir",
    "evaluate": "evaluate.output",
    "report": "report.output",
    "export": "export.dir",
    "bench": "bench.dir",
}


def dispatch(command: str, words: Sequence[str]) -> None:
    line, ranks = parse_command_line(words), int(os.environ.get("WORLD_SIZE", "1"))
    is_first = ranks == 1 or os.environ.get("RANK", "0") == "0"
    if line.help or line.show is not None:
        if is_first:
            _show(command, line)
    elif line.multirun:
        _sweep(command, line)
    elif command in _ON_ALL_RANKS and ranks > 1:
        _run_on_all_ranks(command, line, ranks)
    elif is_first:  # One process does all of any other command.
        config = config_of(line, command, ranks)
        _import_command(command).run(config)


def _run_on_all_ranks(command: str, line: CommandLine, ranks: int) -> None:
    """The first rank reads the config for all.

    Their clocks differ, and on NFS a node that looks for run.dir too early keeps finding it absent.
    """
    module = _import_command(command)
    import torch.distributed as dist

    from dsv_train.parallel.process import process_group
    from dsv_train.peers import Peers, RankGroup

    with process_group():
        peers = Peers(RankGroup(dist.group.WORLD))
        module.run(peers.first(lambda: config_of(line, command, ranks)))


def _sweep(command: str, line: CommandLine) -> None:
    if "RANK" in os.environ:
        raise UserError(
            "--multirun does not work under torchrun, whose ranks start, stop and restart as one "
            "run. Call torchrun once for each value, or sweep on one GPU with `dsv`."
        )
    runs = runs_of(line)
    configs = [config_of(run, command, 1) for run in runs]  # A mistake shows before any work.
    swept = [[word for word in run.overrides if word not in line.overrides] for run in runs]
    if command in _OUTPUTS:
        _check_outputs(_OUTPUTS[command], configs, swept)
    module, failed = _import_command(command), []
    import torch

    flags = [word for word in sys.argv[2:] if word not in (*line.overrides, "--multirun", "-m")]
    for run, config, words in zip(runs, configs, swept, strict=True):
        logger.info("Run %d of %d: %s", run.number + 1, len(runs), shlex.join(words))
        sys.argv[2:] = [*flags, *run.overrides]  # `dsv plan` prints them in its launch line.
        try:
            module.run(config)
        except UserError as error:
            logger.error("error: %s", error)
            failed.append(shlex.join(words))
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
    if failed:
        raise UserError(f"{len(failed)} of {len(runs)} runs failed: {'; '.join(failed)}.")


def _check_outputs(key: str, configs: list[Config], swept: list[list[str]]) -> None:
    first: dict[Path, list[str]] = {}
    for config, words in zip(configs, swept, strict=True):
        place = attrgetter(key)(config) or config.run.dir
        other = first.setdefault(Path(place).expanduser().resolve(), words)
        if other is not words:
            raise UserError(
                f"The runs with {shlex.join(other)} and with {shlex.join(words)} would share "
                f"{place}. Put the swept keys into {key}, as in '{key}=runs/lr_${{optimizer.lr}}', "
                f"or number the runs with '{key}=runs/${{hydra:job.num}}'."
            )


def _show(command: str, line: CommandLine) -> None:
    texts = [_describe(config_of(run, command), line.show) for run in runs_of(line)]
    if line.help:
        print(f"usage: dsv {command} [flags] [key=value ...]\n\nFlags:\n{flags_help()}\nPresets:")
        for group, presets in Files(line.folders).groups().items():
            print(f"  {group}={' | '.join(presets)}")
        print("\nKeys and their values:")
    print(*texts, sep="---\n", end="")


def _describe(config: Config, part: str | None) -> str:
    if not part:
        return config_text(config)
    if part in SECTIONS:
        keys = yaml.safe_load(config_text(config))[part]
        return f"# @package {part}\n{yaml.safe_dump(keys, sort_keys=False, allow_unicode=True)}"
    if part not in TYPES:
        raise UserError(f"--package {unknown_key(part)}")
    value = attrgetter(part)(config)
    return f"{value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}\n"


def _import_command(command: str) -> ModuleType:
    """Start-up is a quarter shorter if the garbage collector skips what torch's import makes."""
    gc.disable()
    try:
        return importlib.import_module(f"dsv_train.commands.{command}")
    finally:
        gc.freeze()
        gc.enable()
