"""What `dsv evaluate` compares."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EvaluateConfig:
    dir: str | None = None
