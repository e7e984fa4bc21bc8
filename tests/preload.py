"""The last thing that the fork server imports: work that every rank would otherwise repeat."""

import gc

import pytest  # noqa: F401
import torch._inductor.config  # noqa: F401  Deterministic mode imports it.

from dsv_train.configs.load import load_config

for preset in ("trainer.steps=1", "attention=dense", "attention=window"):
    load_config([preset])  # Each choice of presets is composed once.
gc.freeze()  # A rank's collector would touch, and so copy, every page that it inherits.
