"""A MovieGen-like diffusion transformer."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from dsv_train.models.block import Block, SelfAttention, modulate, rms_norm
from dsv_train.models.config import ModelConfig
from dsv_train.models.layout import TokenLayout
from dsv_train.models.positions import LearnedPositions, random_waves, rope_table, time_features

_TIME_FEATURES = 256


class DiT(nn.Module):
    """Predicts the flow's velocity for the tokens at hand.

    Its parameters are unset until `initial_weights` or a checkpoint fills them, so that it can
    be built on the meta device and sharded first.
    """

    def __init__(self, config: ModelConfig, latent_channels: int, text_dim: int) -> None:
        super().__init__()
        self.config = config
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
            rope, embedding = None, self.positions(layout.positions).to(x.dtype)
        for block in self.blocks:
            x = block(x, modulation, text, text_mask, rope, embedding)
        return self.patch_out(modulate(x, *self.final_modulation(condition).chunk(2, dim=-1)))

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
