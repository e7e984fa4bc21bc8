"""A checkpoint's weights in diffusers' names: all of them, a LoRA, or the two merged."""

import json
from collections.abc import Callable

import torch
from torch import Tensor

from dsv_train.configs.schema import Config
from dsv_train.errors import UserError
from dsv_train.models.families import PREFIX, Family, family_of
from dsv_train.models.lora import stored_name
from dsv_train.models.lora_update import LoraUpdate
from dsv_train.models.pretrained import Pretrained
from dsv_train.training.checkpoint import Checkpoint
from dsv_train.training.checkpoint.loading import check_base
from dsv_train.training.lora_start import ORIGIN
from dsv_train.training.saved_model import with_base

Fetch = Callable[[list[str]], dict[str, Tensor]]


class ExportedWeights:
    """As the `export` section asks. `config` may also say where model.pretrained is now."""

    def __init__(self, checkpoint: Checkpoint, config: Config) -> None:
        asked, model = config.export, checkpoint.config.model
        if asked.format == "comfyui" and not model.pretrained:
            raise UserError(
                f"export.format=comfyui needs a model that ComfyUI knows, and {checkpoint.path} "
                "holds our own DiT. Leave the key out."
            )
        self.checkpoint = checkpoint
        self.part = asked.weights if asked.weights in checkpoint.parts else "model"
        # Of a LoRA, and of the blocks' matrices.
        self.dtype = torch.bfloat16 if asked.precision == "bf16" else torch.float32
        self.is_lora = bool(model.lora_rank) and not asked.merge
        self.base = None  # What a LoRA is merged into, if it is merged.
        if asked.merge and model.lora_rank:
            moved = None if config.model.pretrained == model.pretrained else config.model.pretrained
            self.base = Pretrained(with_base(checkpoint, moved).model)
            check_base(self.base, checkpoint)

    @property
    def family(self) -> Family:
        kind, base = self.checkpoint.config.model.kind, self.checkpoint.state["pretrained"]
        return family_of(kind)(base["config"])

    @property
    def metadata(self) -> dict[str, str]:
        """For a file that travels alone. By it, a run refuses a LoRA of another model."""
        origin = {"expert": self.checkpoint.config.model.expert, "row": self.checkpoint.origin}
        origin["signature"] = self.checkpoint.state["pretrained"]["signature"][0]
        return {"format": "pt", ORIGIN: json.dumps(origin)}

    def lora(self) -> LoraUpdate:
        """The trained adapters, and what the run kept fixed of a LoRA that it started from."""
        checkpoint = self.checkpoint
        trained = {stored_name(name): x for name, x in checkpoint.read(self.part).items()}
        scale = checkpoint.config.model.lora_scale
        return checkpoint.fixed_update() | LoraUpdate.from_tensors(trained, scale)

    def whole(self) -> tuple[dict[str, Tensor], Fetch]:
        """All the weights on the meta device, and a function that reads some of them."""
        checkpoint, base = self.checkpoint, self.base
        if base is None:
            saved = checkpoint.layout(self.part)
            layout = {name.removeprefix(PREFIX): x for name, x in saved.items()}
            saved_as = dict(zip(layout, saved, strict=True))
        else:
            shapes, update = base.architecture.parameter_shapes(), self.lora()
            layout = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
        for name, x in layout.items():
            if x.ndim == 2 and "blocks." in name:
                layout[name] = x.to(self.dtype)

        def fetch(names: list[str]) -> dict[str, Tensor]:
            if base is not None:
                return {
                    name: update.added_to(name, base.weights.read(name)).to(layout[name].dtype)
                    for name in names
                }
            tensors = checkpoint.read(self.part, {saved_as[n]: layout[n] for n in names})
            return dict(zip(names, tensors.values(), strict=True))

        return layout, fetch
