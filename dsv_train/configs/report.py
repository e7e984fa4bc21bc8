"""What `dsv report` shows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReportConfig:
    dir: str | None = None
