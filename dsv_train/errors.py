"""Errors that the user can fix, and the checks that configs share."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path


class UserError(ValueError):
    """A fault in the config or the data. The message names the cause and the fix.

    The command line prints it without a traceback.
    """


@contextmanager
def writing_to(
    key: str, path: Path, note: str = "", also: type[Exception] = OSError
) -> Iterator[None]:
    """Report a failed write to the path that a config key names.

    note: more sentences for the message. also: a library's own error type for a failed write.
    """
    try:
        yield
    except (OSError, also) as error:
        raise UserError(
            f"{key}={path} cannot be written: {error}. Check the path, its permissions and the "
            f"free space, or set {key} to another path. {note}".rstrip()
        ) from error


def check_choice(key: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        listed = ", ".join(str(choice) for choice in choices)
        raise UserError(f"{key}={value} is not known. Set it to one of: {listed}.")


def check_version(saved: object, version: int, newest: int) -> None:
    """Refuse a file or folder that a later release wrote."""
    if version > newest:
        raise UserError(
            f"{saved} has format version {version}, and this release reads up to version "
            f"{newest}. Upgrade dsv-train."
        )


def check_range(
    key: str,
    value: float,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    below: float | None = None,
) -> None:
    """Refuse a value that is not finite or lies outside the given bounds."""
    bounds = [
        ("at least", least, least is None or value >= least),
        ("above", above, above is None or value > above),
        ("at most", most, most is None or value <= most),
        ("below", below, below is None or value < below),
    ]
    if math.isfinite(value) and all(holds for _, _, holds in bounds):
        return
    wanted = " and ".join(f"{words} {bound}" for words, bound, _ in bounds if bound is not None)
    number = "a number" if math.isfinite(value) else "a finite number"
    number += f" that is {wanted}" * bool(wanted)
    raise UserError(f"{key}={value} is out of range. Set it to {number}.")
