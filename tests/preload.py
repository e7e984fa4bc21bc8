"""The last thing that the fork server imports: work that every rank would otherwise repeat."""

import gc

from dsv_train.configs.load import load_config

load_config(["trainer.steps=1"])  # The first call finds Hydra's plugins and fills caches.
gc.freeze()  # A rank's collector would touch, and so copy, every page that it inherits.
