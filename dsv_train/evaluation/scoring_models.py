"""Load the pretrained models that score videos, from a folder or the Hugging Face Hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dsv_train.errors import UserError


@contextmanager
def loading(key: str, name: str) -> Iterator[None]:
    try:
        yield
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Each library and file format has error types of its own.
        # Libraries follow the cause with advice of their own.
        cause = re.split(r"\.\s|\n", str(error).strip())[0].rstrip(".") or type(error).__name__
        fix = (
            "Install the module, add its folder to PYTHONPATH"
            if isinstance(error, ImportError)
            else "Check the name and the network, give the path of a copy"
        )
        raise UserError(
            f"{key}={name} cannot be loaded: {cause}. {fix}, or set {key}=null to do without its "
            "score."
        ) from error


class ImageModel:
    """A transformers model in float32, with the preprocessing that it was published with."""

    def __init__(self, key: str, name: str, device: torch.device) -> None:
        from transformers import AutoImageProcessor, AutoModel

        self.device, self.location = device, str(Path(name).expanduser())
        with loading(key, name):
            model, report = AutoModel.from_pretrained(
                self.location, dtype=torch.float32, output_loading_info=True
            )
            self._processor = AutoImageProcessor.from_pretrained(self.location)
        if missing := sorted(report["missing_keys"]):
            raise UserError(
                f"{key}={name} lacks {len(missing)} weights, such as {missing[0]}, which would be "
                "left random. Name a model that has them all."
            )
        self.model: Any = model.eval().requires_grad_(False).to(device)

    def pixels(self, frames: np.ndarray) -> Tensor:
        """uint8 [T, H, W, 3] to the model's input."""
        images = [Image.fromarray(frame) for frame in frames]
        return self._processor(images=images, return_tensors="pt")["pixel_values"].to(self.device)
