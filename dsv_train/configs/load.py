"""From a command line to a checked, frozen config.

Each of these wins over those before it: the defaults, the config that the run has saved, the
presets and files of the command, and its overrides.
"""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import MISSING

from dsv_train.configs.command_line import (
    CommandLine,
    Overrides,
    parse_command_line,
    read_overrides,
)
from dsv_train.configs.composition import GROUPS, Files, Layer
from dsv_train.configs.escaping import as_typed, literal
from dsv_train.configs.key_values import (
    TYPES,
    Setting,
    Settings,
    check_known,
    flatten,
    resolve,
    set_dataset_keys,
)
from dsv_train.configs.pretrained_defaults import follow_pretrained
from dsv_train.configs.saved_settings import (
    CONFIG,
    for_new_run,
    has_checkpoint,
    settings_of_file,
    settings_of_run,
    source_keys,
    with_layout_for,
)
from dsv_train.configs.schema import Config, saved_config
from dsv_train.configs.training_config import PIXEL_SHIFT
from dsv_train.errors import UserError
from dsv_train.sparsity.attention_config import usual_rank

logger = logging.getLogger(__name__)

_ENCODERS = ("data.vae", "data.text_encoder", "data.image_encoder")
# These commands take such keys from the saved model, and read a given one as a request to differ.
_NOT_INHERITED = {
    "sample": (
        *("presets.", "model.", "attention.", "parallel.", "trainer.compile", "trainer.precision"),
        *("trainer.fp8_base", *_ENCODERS),
    ),
    "evaluate": ("presets.", "model.", "attention.", "data."),
}
# Giving one key of such a pair drops the saved value of the other.
_ALTERNATIVES = (
    {"sample.prompt", "sample.prompts"},
    {"sample.image", "validation.images"},
    {"data.path", "data.datasets"},
)


def load_config(words: Sequence[str] = (), command: str | None = None) -> Config:
    """The config of `dsv COMMAND WORDS`.

    Without a command it is that of training, but reads a saved run only if run.dir is given.
    """
    return config_of(parse_command_line(words), command)


def config_of(line: CommandLine, command: str | None, ranks: int = 0) -> Config:
    """ranks: how many will train with it, if that is known."""
    files = Files(line.folders, line.name)
    asked = read_overrides(line.overrides, files)
    file = files.path_of(line.name or "config")
    copied = (settings_of_file(file) if line.name else None) or {}
    if copied:  # A saved config stands in for the run's, so presets win over it.
        files = Files(line.folders)
    # The command is composed twice: first to learn run.dir, and then over that run's config.
    new = _compose(files, asked, copied, line)
    run_dir = _run_dir(new, copied)
    if copied and "run.dir" not in new.given:
        _check_is_its_own(file, Path(run_dir))

    is_named = "run.dir" in new.settings and not (
        command == "sample" and new.settings.get("sample.source", Setting(None)).value
    )
    saved = settings_of_run(Path(run_dir)) if is_named or command == "train" else {}
    if command == "train":
        if saved and not has_checkpoint(Path(run_dir)):
            if not is_named or _starts_afresh(new, saved, line):
                saved = {}
            elif ranks:
                logger.info("Keys that are not given keep their values in %s/%s.", run_dir, CONFIG)
        saved = with_layout_for(saved, ranks, asked.values.get("parallel.context"))
    saved |= for_new_run(copied, file.parent)
    if saved:
        left_out = _NOT_INHERITED.get(command or "", ())
        kept = {key: setting for key, setting in saved.items() if not key.startswith(left_out)}
        new = _compose(files, asked, kept, line)
    if command == "sample" and not any(key.startswith("parallel.") for key in asked.values):
        # The layout in a file or a recipe is meant for training, which may have had more ranks.
        new.settings = with_layout_for(new.settings, ranks, None)
    new.settings["run.dir"] = Setting(literal(run_dir))
    return _build(new, saved, is_copy=bool(copied))


def read_config(path: Path) -> Config:
    """The config that a run saved."""
    if (settings := settings_of_file(path)) is None:
        raise UserError(
            f"{path} is not a config that this release can read. Name the folder of a run, or "
            "upgrade dsv_train."
        )
    return saved_config(resolve({key: x for key, x in settings.items() if key in TYPES}, {}))


@dataclass
class _Composed:
    settings: Settings  # The keys that do not have their defaults.
    given: set[str]  # By the user, and not by a preset of ours.
    inherited: set[str]  # From the saved config.
    lacking: Settings  # Marked ??? in a file, and not given.
    named: set[str]  # The groups whose presets the user chose.
    hydra: dict[str, Any]


def _run_dir(new: _Composed, copied: Settings) -> str:
    run_dir = resolve(new.settings, new.hydra, "run.dir")["run"]["dir"]
    if "${" in str(new.settings.get("run.dir", Setting(None)).value):
        # It may name a key that follows from others. Any mistake shows again later.
        with suppress(UserError):
            run_dir = _build(new, copied).run.dir
    # Not every shell expands the ~ in key=~/folder.
    return str(Path(run_dir).expanduser() if run_dir.startswith("~/") else run_dir)


def _check_is_its_own(file: Path, run_dir: Path) -> None:
    """The config in a run's folder that was copied or moved still names the original."""
    folder = file.parent
    if file.name == CONFIG and has_checkpoint(folder) and folder.resolve() != run_dir.resolve():
        raise UserError(
            f"{file} is in a run's folder, but names run.dir={run_dir}. Add run.dir={folder} to "
            "continue the run in that folder, or a new run.dir to repeat it."
        )


def _starts_afresh(new: _Composed, saved: Settings, line: CommandLine) -> bool:
    """Whether the command gives the model and the data by itself, as a corrected launch does."""
    sources = source_keys(saved)
    names_model, names_data = new.named & {"model", "recipe"}, new.given & sources
    is_same_model = all(
        key in saved and saved[key].value == setting.value
        for key, setting in new.settings.items()
        if key.startswith("model.")
    )
    is_whole = (names_model or is_same_model) and (names_data or not sources)
    return bool(is_whole and (names_model or names_data or line.name))


def _compose(files: Files, asked: Overrides, saved: Settings, line: CommandLine) -> _Composed:
    before = {group: saved.get(f"presets.{group}", Setting(None)).value for group in GROUPS}
    choices: dict[str, Any] = asked.choices
    earlier: list[Layer] = []
    named = files.named(choices)
    if saved:
        # The run's values already include its presets, and the overrides that it had on top.
        ours = Files()
        usable = {g: x if x in ours.get_group_options(g) else None for g, x in before.items()}
        earlier = ours.layers(usable)[0]
        choices = usable | {g: x for g, x in named.items() if g in GROUPS} | choices
    layers, chosen = files.layers(choices)

    settings: Settings = {}
    for layer in layers:
        settings |= layer.settings
    given = {key for layer in layers if not layer.is_ours for key in layer.settings}
    variables = (settings.keys() | asked.values.keys()) - TYPES.keys()
    settings |= {key: Setting(as_typed(value, variables)) for key, value in asked.values.items()}
    given |= asked.values.keys()
    required = {key for key in given - asked.values.keys() if settings[key].value == MISSING}
    lacking = {key: settings.pop(key) for key in required - saved.keys()}
    if fixed := sorted(key for key in given if key.startswith("presets.")):
        raise settings[fixed[0]].error(f"{fixed[0]} is only a record. Write {fixed[0][8:]}=NAME.")

    # The saved keys that this command replaces: its own, and those of presets that come or go.
    unset = required | {key for key, setting in settings.items() if setting.value in (None, [])}
    replaced = given | {f"{group}.kind" for group in named}
    for layer in (*earlier, *layers):
        if (layer in earlier) == (layer in layers):
            continue
        # A run that has no record of these presets could not resume with others than its own.
        is_own = before["model"] is None and layer.is_ours and layer.file.parent.name != "attention"
        sections = ("model.", "data.") if saved and is_own else ("",)
        replaced |= {key for key in layer.settings if key.startswith(sections)}
    replaced = replaced.union(*(pair for pair in _ALTERNATIVES if pair & (replaced - unset)))
    if saved:
        # Any other key that a run has not saved is of a later release, and has its default.
        settings = {k: x for k, x in settings.items() if k in replaced or k == "wandb.mode"}
    inherited = saved.keys() - (replaced - required) - asked.deleted
    settings |= {key: saved[key] for key in inherited}
    for key in asked.deleted - asked.values.keys():
        settings.pop(key, None)
    presets = {g: chosen.get(g) if g in named or not saved else before[g] for g in GROUPS}
    settings |= {f"presets.{group}": Setting(literal(name)) for group, name in presets.items()}
    check_known(settings)
    given &= settings.keys()
    return _Composed(settings, given, inherited, lacking, set(named), _hydra(line, chosen))


def _hydra(line: CommandLine, choices: dict[str, Any]) -> dict[str, Any]:
    """What Hydra's users put into the names of folders."""
    words = sorted(word for word in line.overrides if "${hydra" not in word)
    job = {"num": line.number, "override_dirname": ",".join(words), "config_name": line.name}
    return {"job": job, "runtime": {"choices": choices, "cwd": str(Path.cwd())}}


def _build(composed: _Composed, saved: Settings, is_copy: bool = False) -> Config:
    settings = dict(composed.settings)
    set_dataset_keys(settings)
    for key, setting in composed.lacking.items():
        raise setting.error(f"{key} has no value. Add {key}=VALUE to the command.")
    tree = resolve(settings, composed.hydra)
    try:
        plain = dict(flatten(tree))
        _fill_in(tree, composed, saved, is_copy)
        if any("${" in str(setting.value) for setting in settings.values()):
            # An interpolation may name a key that has only now been filled in.
            filled = {key: Setting(literal(x)) for key, x in flatten(tree) if x != plain[key]}
            tree = resolve(settings | filled, composed.hydra)
        return saved_config(tree)
    except UserError as error:
        keys = [key for key in re.findall(r"\w+\.\w+", str(error)) if key in TYPES]
        if keys and keys[0] in composed.given | composed.inherited:
            raise settings[keys[0]].error(str(error)) from None
        raise


def _fill_in(tree: dict[str, Any], composed: _Composed, saved: Settings, is_copy: bool) -> None:
    """The keys whose defaults depend on other keys."""
    if tree["data"]["cache"] is None:
        tree["data"]["cache"] = str(Path(tree["run"]["dir"]) / "cache")
    elif "data.cache" in composed.inherited:
        tree["data"]["cache"] = str(Path(tree["data"]["cache"]))  # run.dir may end in a slash.
    # A run that is only read does not need its pretrained model. A copy may have been edited.
    changed = {key.partition(".")[0] for key in composed.settings.keys() - composed.inherited}
    if tree["model"]["pretrained"] and (is_copy or changed & {"model", "data"}):
        follow_pretrained(tree, composed.given | _independent(composed.inherited, saved))
    # A saved value that was the default for another model or codec is chosen again.
    was = {key: setting.value for key, setting in saved.items()}
    kept = {key: was[key] for key in composed.inherited}
    was_usual = is_copy and kept.get("attention.rank") == usual_rank(was.get("model.head_size", 0))
    is_paper = tree["presets"]["attention"] == "dsv_paper"
    if "attention.rank" not in composed.settings or (was_usual and not is_paper):
        tree["attention"]["rank"] = usual_rank(tree["model"]["head_size"])
    has_new_vae = tree["data"]["vae"] and not was.get("data.vae")
    if has_new_vae and kept.get("objective.shift") == PIXEL_SHIFT:
        tree["objective"]["shift"] = None
    if "attention.predictor_start" not in composed.settings and tree["checkpoint"]["start_from"]:
        tree["attention"]["predictor_start"] = "factorised"  # Trained scores are worth fitting.


def _independent(inherited: set[str], saved: Settings) -> set[str]:
    """The saved keys that stay as they are when model.pretrained moves or changes."""
    if (before := saved.get("model.pretrained", Setting(None)).value) is None:
        return set()
    if "model.pretrained" in inherited:
        return inherited
    following = {key for key in inherited & set(_ENCODERS) if saved[key].value in (None, before)}
    fixed = ("model.", "data.text_format", "data.first_frame")
    return {key for key in inherited - following if not key.startswith(fixed)}
