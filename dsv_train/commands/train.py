"""`dsv train`: train a model, or resume the run in run.dir."""

import sys

from dsv_train.configs.schema import Config
from dsv_train.parallel.process import process_group
from dsv_train.training.loop import train


def run(config: Config) -> None:
    with process_group() as device:
        if exit_code := train(config, device):
            sys.exit(exit_code)
