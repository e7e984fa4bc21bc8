"""The base of the config's sections, whose keys give their legal values beside their defaults."""

from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, TypeVar

from dsv_train.errors import UserError, check_choice, check_range

T = TypeVar("T")


def ranged(default: T, **bounds: Any) -> T:
    """A number within these bounds of `check_range`."""
    return field(default=default, metadata={"check": partial(check_range, **bounds)})


def one_of(default: T, choices: tuple[object, ...]) -> T:
    return field(default=default, metadata={"check": partial(check_choice, choices=choices)})


def any_text(default: T) -> T:
    """Text that may be empty. Other keys refuse that, as it is usually an unset shell variable."""
    return field(default=default, metadata={"check": lambda key, value: None})


@dataclass(frozen=True)
class Section:
    """`TrainerConfig` is the section `trainer`. A subclass adds the checks that span keys."""

    def __post_init__(self) -> None:
        section = type(self).__name__.removesuffix("Config").lower()
        for each in fields(self):
            key, value = f"{section}.{each.name}", getattr(self, each.name)
            if value is not None and "check" in each.metadata:
                each.metadata["check"](key, value)
            elif isinstance(value, str) and not value.strip():
                fix = "Name a folder" if each.name == "dir" else "Give it a value"
                or_null = "" if each.type is str else f", or set {key}=null"
                raise UserError(f"{key} is empty. {fix}{or_null}.")
