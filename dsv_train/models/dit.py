"""A MovieGen-like diffusion transformer."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from dsv_train import storage
from dsv_train.errors import UserError, check_version
from dsv_train.models.dit_block import Block, SelfAttention, modulate, rms_norm
from dsv_train.models.layout import TokenLayout, token_layout
from dsv_train.models.model_config import ModelConfig
from dsv_train.models.positions import LearnedPositions, random_waves, rope_table, time_features
from dsv_train.models.weight_files import WeightFiles, weight_file_names, write_weights

WEIGHTS = "model"
_FORMAT_VERSION = 1
_SHAPE_KEYS = ("blocks", "heads", "head_size", "mlp_size", "patch", "positions", "max_positions")
_TIME_FEATURES = 256


class DiT(nn.Module):
    """Predicts the flow's velocity for this rank's tokens.

    Its parameters are unset until `initial_weights` or a checkpoint fills them, so that it can
    be built on the meta device and sharded first.
    """

    def __init__(self, config: ModelConfig, latent_channels: int, text_dim: int) -> None:
        super().__init__()
        self.config, self.latent_channels, self.text_dim = config, latent_channels, text_dim
        width, patch_values = config.width, latent_channels * math.prod(config.patch)
        self.patch_in = nn.Linear(patch_values, width)
        self.text_in = nn.Linear(text_dim, width)
        self.time_in = nn.Sequential(
            nn.Linear(_TIME_FEATURES, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
        )
        self.block_modulation = nn.Linear(width, 6 * width)
        learned = config.positions == "learned"
        self.positions = LearnedPositions(config.max_positions, width) if learned else None
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.blocks))
        self.final_modulation = nn.Linear(width, 2 * width)
        self.patch_out = nn.Linear(width, patch_values)

    def forward(
        self, tokens: Tensor, time: Tensor, text: Tensor, text_mask: Tensor, layout: TokenLayout
    ) -> Tensor:
        """tokens: [B, S, patch values]. time: [B], 1 is noise. text: [B, L, E]. mask: [B, L]."""
        x = self.patch_in(tokens)
        text = rms_norm(self.text_in(text))
        condition = self.time_in(time_features(time, _TIME_FEATURES).to(x.dtype))[:, None]
        modulation = self.block_modulation(condition)
        if self.positions is None:
            rope, embedding = rope_table(layout.positions, self.config.head_size), None
        else:
            rope, embedding = None, self.positions(layout).to(x.dtype)
        for block in self.blocks:
            x = block(x, modulation, text, text_mask, rope, embedding)
        return self.patch_out(modulate(x, *self.final_modulation(condition).chunk(2, dim=-1)))

    def velocity(
        self, latents: Tensor, time: Tensor, text: Tensor, text_mask: Tensor | None = None
    ) -> Tensor:
        """The same for whole clips: latents [B, C, T, H, W] -> noise minus clean, of that shape."""
        layout = token_layout(self.config.token_grid(latents.shape[2:]), latents.device)
        if text_mask is None:
            text_mask = text.new_ones(text.shape[:2], dtype=torch.bool)
        tokens = self(layout.to_tokens(latents), time, text, text_mask, layout)
        return layout.to_latents(tokens, self.config.patch)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write config.json and the weights, for `from_pretrained`."""
        path, weights = Path(folder).expanduser(), self.state_dict()
        with storage.staged(path) as draft:
            write_weights(
                draft,
                WEIGHTS,
                {name: x.nbytes for name, x in weights.items()},
                lambda names: {name: weights[name].cpu().contiguous() for name in names},
            )
            write_dit_config(draft, self.config, self.latent_channels, self.text_dim)
            # Shards or an index of an earlier save would be read in place of the new files.
            storage.move_in(draft, outdated=weight_file_names(path, WEIGHTS))

    @classmethod
    def from_pretrained(
        cls, folder: str | os.PathLike[str], dtype: torch.dtype = torch.float32
    ) -> "DiT":
        """From `save_pretrained` or `dsv export`: on the CPU, with dense attention."""
        path = Path(folder).expanduser()
        with torch.device("meta"):
            model = cls(*_read_dit_config(path))
        files = WeightFiles(path, WEIGHTS)
        extra = [f"{name} is too many" for name in files.shapes.keys() - model.state_dict().keys()]
        if misfit := files.misfit(model.state_dict()) or min(extra, default=None):
            raise UserError(
                f"{path} does not fit its own config.json: {misfit}. "
                "Check that its weights and its config belong together."
            )
        weights = {name: files.read(name).to(dtype, copy=True) for name in files.shapes}
        model.load_state_dict(weights, assign=True)
        return model.eval()

    def kept_in_float32(self) -> tuple[list[nn.Module], list[tuple[nn.Module, str]]]:
        """The modules and the single parameters that sharding must not round: none."""
        return [], []

    def set_attention(self, modules: Sequence[nn.Module]) -> None:
        """Give each block the module that maps its q, k and v to an output."""
        layers = [module for module in self.modules() if isinstance(module, SelfAttention)]
        for layer, module in zip(layers, modules, strict=True):
            layer.attend = module

    def initial_weights(self, generator: torch.Generator) -> Iterator[tuple[nn.Parameter, Tensor]]:
        """Each parameter with its whole first value, one at a time: the model may not fit."""
        for name, parameter in self.named_parameters():
            yield parameter, self._initial_value(name, parameter.shape, generator)

    def _initial_value(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        if name.endswith("gain"):
            return torch.ones(shape, device=generator.device)
        # Every branch ends in zeros, so that each block starts as the identity.
        if name.endswith(("bias", "out.weight", "down.weight", "modulation.weight")):
            return torch.zeros(shape, device=generator.device)
        if name == "positions.tables":
            return random_waves(shape, generator)
        return shape[1] ** -0.5 * torch.randn(shape, generator=generator, device=generator.device)


def write_dit_config(
    folder: Path, config: ModelConfig, latent_channels: int, text_dim: int
) -> None:
    saved = {"_class_name": "DiT", "format_version": _FORMAT_VERSION}
    saved |= {key: getattr(config, key) for key in _SHAPE_KEYS}
    saved |= {"latent_channels": latent_channels, "text_dim": text_dim}
    (folder / "config.json").write_text(json.dumps(saved, indent=2) + "\n")


def _read_dit_config(folder: Path) -> tuple[ModelConfig, int, int]:
    try:
        saved = json.loads((folder / "config.json").read_bytes())
        if saved["_class_name"] != "DiT":
            raise UserError(f"{folder} holds a {saved['_class_name']}. Load it with diffusers.")
        check_version(folder, saved["format_version"], _FORMAT_VERSION)
        shape = {key: saved[key] for key in _SHAPE_KEYS}
        shape["patch"] = tuple(shape["patch"])
        return ModelConfig(**shape), saved["latent_channels"], saved["text_dim"]
    except (OSError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise UserError(
            f"{folder} has no config.json of a DiT. Name a folder that `dsv export` or "
            "save_pretrained wrote."
        ) from error
