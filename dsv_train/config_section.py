"""The base of the config's sections, whose keys give their legal values beside their defaults."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, TypeVar

from dsv_train.errors import UserError, check_choice, check_range

T = TypeVar("T")


def ranged(default: T, **bounds: Any) -> T:
    """A number, or a list of numbers, within these bounds of `check_range`."""
    return _key(default, partial(check_range, **bounds))


def one_of(default: T, choices: Collection[object]) -> T:
    return _key(default, partial(check_choice, choices=choices))


def any_text(default: T) -> T:
    """Text that may be empty. Other keys refuse that, as it is usually an unset shell variable."""
    return _key(default, lambda key, value: None)


def _key(default: Any, check: Callable[[str, Any], None]) -> Any:
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata={"check": check})
    return field(default=default, metadata={"check": check})


def without_empty_text(section: type, keys: dict[str, Any]) -> dict[str, Any]:
    """Less the keys that `section` would refuse as empty."""
    checked = {each.name for each in fields(section) if each.metadata}
    return {key: x for key, x in keys.items() if key in checked or not _is_empty(x)}


def _is_empty(value: object) -> bool:
    return isinstance(value, str) and not value.strip()


@dataclass(frozen=True)
class Section:
    """`TrainerConfig` is the section `trainer`. A subclass adds the checks that span keys."""

    def __post_init__(self) -> None:
        section = type(self).__name__.removesuffix("Config").lower()
        for each in fields(self):
            key, value = f"{section}.{each.name}", getattr(self, each.name)
            check = each.metadata.get("check")
            if check and isinstance(value, list):
                for number, item in enumerate(value):
                    check(f"{key}[{number}]", item)
            elif check and value is not None:
                check(key, value)
            elif _is_empty(value):
                fix = "Name a folder" if each.name == "dir" else "Give it a value"
                or_null = "" if each.type is str else f", or set {key}=null"
                raise UserError(f"{key} is empty. {fix}{or_null}.")
