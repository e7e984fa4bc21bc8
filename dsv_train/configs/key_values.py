"""Config keys one by one: their types, where a value came from, and the errors that name both."""

import dataclasses
import difflib
import re
import typing
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dsv_train.configs.escaping import literal
from dsv_train.configs.schema import Config
from dsv_train.errors import UserError

SECTIONS: dict[str, Any] = typing.get_type_hints(Config)
TYPES = {
    f"{section}.{name}": hint
    for section, keys in SECTIONS.items()
    for name, hint in typing.get_type_hints(keys).items()
}
_TYPE_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_LIST_EXAMPLES = {
    "checkpoint.milestones": "1000,5000",
    "data.buckets": "17x256x448,17x448x256",
    "data.datasets": "{path:a,weight:3},{path:b,weight:1}",
    "model.lora_layers": "to_q,to_v",
    "report.blocks": "0,3",
    "report.heads": "0,3",
    "bench.tokens": "32768",
    "trainer.profile_steps": "20,21",
}
_DATASET_KEY = re.compile(r"data\.datasets\.(\d+)\.(\w+)")
_STARTED = datetime.now()

OmegaConf.register_new_resolver("now", lambda pattern: _STARTED.strftime(pattern), replace=True)
OmegaConf.register_new_resolver("hydra", lambda key, _root_: _select(_root_, key), replace=True)


class Setting(NamedTuple):
    value: Any  # Its text is in OmegaConf's syntax.
    file: Path | None = None  # None: the command line.

    def error(self, message: str) -> UserError:
        return UserError(f"In {self.file}: {message}" if self.file else message)


Settings = dict[str, Setting]


def is_text(key: str) -> bool:
    return TYPES.get(_DATASET_KEY.sub(r"data.\2", key)) in (str, str | None)


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and key not in TYPES:
            yield from flatten(value, f"{key}.")
        elif value is not None or key not in SECTIONS:  # A section may be all comments.
            yield key, value


def parse_value(key: str, text: str) -> Any:
    """A value from the command line. Text bypasses Hydra's grammar, which refuses many paths."""
    if not is_text(key):
        try:
            override = OverridesParser.create().parse_override(f"key={text}")
            if not override.is_sweep_override():
                return override.value()
        except HydraException:
            pass
        if key in TYPES:
            may_sweep = "," in text and "[" not in text
            hint = " To make a run for each value, add --multirun." * may_sweep
            raise UserError(_wrong_type(key, text) + hint)
    if text == "null" and (TYPES.get(key) is not str or key == "run.dir"):
        return None
    # Hydra's users add inner quotes by habit. Two quotations, one at each end, are part of a text.
    is_quoted = len(text) >= 2 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1] if is_quoted and text[0] not in text[1:-1] else text


def set_dataset_keys(settings: Settings) -> None:
    """Move each setting such as data.datasets.0.weight into its item of the list."""
    for key in list(settings):
        if found := _DATASET_KEY.fullmatch(key):
            items, number = settings.get("data.datasets", Setting([])).value, int(found[1])
            if not isinstance(items, list) or number >= len(items):
                raise UserError(f"{key} names no item of data.datasets. The first is number 0.")
            item = items[number] if isinstance(items[number], dict) else {"path": items[number]}
            item = item | {found[2]: settings.pop(key).value}
            settings["data.datasets"] = Setting([*items[:number], item, *items[number + 1 :]])


def check_known(settings: Settings) -> None:
    """A key that is not ours must be a variable: one that an interpolation uses."""
    texts = " ".join(str(setting.value) for setting in settings.values())
    used = set(re.findall(r"\$\{\s*\.*(\w+)", texts)) - set(SECTIONS)
    for key, setting in settings.items():
        is_ours = key in TYPES or _DATASET_KEY.fullmatch(key)
        if not is_ours and (key.startswith("hydra.") or key.partition(".")[0] not in used):
            raise setting.error(unknown_key(key))


def unknown_key(key: str) -> str:
    section, _, rest = key.partition(".")
    if section == "hydra":
        return (
            f"{key} would have no effect, because Hydra only composes the config here. Remove it. "
            "A run's folder is run.dir."
        )
    if key in SECTIONS:
        return (
            f"{key} is a section, so set the keys inside it. To choose a preset in a file, write "
            f"`defaults: [{key}: NAME]`."
        )
    if rest in TYPES:
        return f"{key} is not a config key. To set {rest}, begin the file `# @package _global_`."
    siblings = [name for name in TYPES if name.startswith(f"{section}.")]
    near = difflib.get_close_matches(key, [*TYPES, *SECTIONS, "recipe"], n=1, cutoff=0.85)
    near = near or [name for name in TYPES if name.endswith(f".{key.rpartition('.')[2]}")]
    if near:
        return f"{key} is not a config key. Did you mean {' or '.join(near)}?"
    if siblings:
        return f"{key} is not a config key. Use one of: {', '.join(siblings)}."
    return f"{key} is not a config key. `dsv train --help` lists them."


def resolve(settings: Settings, hydra: dict[str, Any], only: str | None = None) -> dict[str, Any]:
    """Every key's value, by section, with types checked and interpolations filled in.

    hydra: what `${hydra:...}` reads. only: the one key to resolve.
    """
    tree = dataclasses.asdict(Config())
    typed = OmegaConf.create({name: OmegaConf.structured(keys) for name, keys in SECTIONS.items()})
    for section in typed.values():
        OmegaConf.set_readonly(section, False)  # As a frozen dataclass is, even to overrides.
    typed.hydra = literal(hydra)
    for key, setting in settings.items():
        if _DATASET_KEY.fullmatch(key):
            continue  # `set_dataset_keys` applies it, once the saved config is known.
        try:
            if setting.value == MISSING and not is_text(key):
                raise TypeError
            OmegaConf.update(typed, key, setting.value, merge=False)
        except (OmegaConfBaseException, TypeError):
            raise setting.error(_wrong_type(key, setting.value)) from None
    for key in settings.keys() & TYPES.keys() if only is None else settings.keys() & {only}:
        section, name = key.split(".")
        try:
            value = MISSING if settings[key].value == MISSING else typed[section][name]
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        except (OmegaConfBaseException, RecursionError) as error:
            raise settings[key].error(
                f"{key} cannot be resolved: {str(error).splitlines()[0]}. Give its value, or "
                "write \\${ for a ${ that is part of the text."
            ) from None
        tree[section][name] = value
    return tree


def _select(root: Any, key: str) -> Any:
    if (value := OmegaConf.select(root, f"hydra.{key}")) is None:
        raise ValueError(f"{key} is not set")
    return value


def _wrong_type(key: str, value: Any) -> str:
    hint, shown = TYPES.get(key, str), "null" if value is None else value
    if isinstance(value, str) and "${" in value:
        return f"{key}={shown} is not a valid interpolation. Write ${{section.key}}."
    if value is None and hint is str:
        return f"{key} cannot be null. Give it a value."
    if typing.get_origin(hint) in (list, tuple):
        default = dict(flatten(dataclasses.asdict(Config())))[key]
        example = ",".join(map(str, default)) or _LIST_EXAMPLES.get(key, "a,'b, c'")
        wanted = f"a list in square brackets, as in {key}=[{example}]"
        wanted += ", with quotes around text that is not plain ASCII" * (not str(shown).isascii())
    else:
        wanted = " or ".join(_TYPE_WORDS.get(x, "null") for x in typing.get_args(hint) or (hint,))
    return f"{key}={shown} has the wrong type. Set it to {wanted}."
