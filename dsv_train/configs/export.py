"""What `dsv export` writes, and where."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExportConfig:
    dir: str | None = None
