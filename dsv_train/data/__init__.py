"""From a folder of videos to batches: manifests, decoding, encoders, the cache and the loader."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dsv_train.data.cache import LatentCache as LatentCache
    from dsv_train.data.config import DataConfig as DataConfig
    from dsv_train.data.layouts import read_dataset as read_dataset
    from dsv_train.data.loader import Batch as Batch
    from dsv_train.data.loader import Loader as Loader
    from dsv_train.data.loader import validation_batches as validation_batches
    from dsv_train.data.preparation import prepare as prepare
    from dsv_train.data.video import read_video as read_video

# Names load on first use, so that decoder processes start without importing torch.
_MODULES = {
    "Batch": "loader",
    "DataConfig": "config",
    "LatentCache": "cache",
    "Loader": "loader",
    "prepare": "preparation",
    "read_dataset": "layouts",
    "read_video": "video",
    "validation_batches": "loader",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
