"""The sizes, conditioning and defaults of a Wan model, from its config."""

from typing import Any, ClassVar

from dsv_train.models.families import Activations, Family
from dsv_train.models.wan import names, published_sampling
from dsv_train.models.wan.model import Wan
from dsv_train.models.wan.processors import TEXT_TOKENS

_SMALL = {"num_layers": 30, "num_attention_heads": 12, "ffn_dim": 8960}
_FROM_IMAGES = {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120}
_TI2V_CHANNELS = 48
_TI2V = {"num_layers": 30, "num_attention_heads": 24, "ffn_dim": 14336}
_TI2V |= {"in_channels": _TI2V_CHANNELS, "out_channels": _TI2V_CHANNELS}


class Architecture(Family):
    CLASS_NAME = "WanTransformer3DModel"
    BLOCKS, QUERY = "blocks", "attn1.to_q"
    TEXT_TOKENS = TEXT_TOKENS
    DEFAULTS: ClassVar = {
        "num_layers": 40,
        "num_attention_heads": 40,
        "attention_head_dim": 128,
        "ffn_dim": 13824,
        "patch_size": [1, 2, 2],
        "in_channels": 16,
        "out_channels": 16,
        "text_dim": 4096,
    }
    PUBLISHED: ClassVar = {
        "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": (_SMALL, {}),
        "Wan-AI/Wan2.1-T2V-14B-Diffusers": ({}, {}),
        "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers": (_FROM_IMAGES, {}),
        "Wan-AI/Wan2.1-I2V-14B-720P-Diffusers": (_FROM_IMAGES, {}),
        "Wan-AI/Wan2.2-T2V-A14B-Diffusers": ({}, {"boundary_ratio": 0.875}),
        "Wan-AI/Wan2.2-I2V-A14B-Diffusers": ({"in_channels": 36}, {"boundary_ratio": 0.9}),
        "Wan-AI/Wan2.2-TI2V-5B-Diffusers": (_TI2V, {"expand_timesteps": True}),
    }
    MODEL = Wan
    NAMINGS = names.NAMINGS
    sampling = staticmethod(published_sampling.settings)

    @property
    def shape(self) -> dict[str, Any]:
        return {
            "blocks": self["num_layers"],
            "heads": self["num_attention_heads"],
            "head_size": self["attention_head_dim"],
            "mlp_size": self["ffn_dim"],
            "patch": tuple(self["patch_size"]),
        }

    @property
    def takes_first_frame(self) -> bool:
        return bool(self["in_channels"] != self.latent_channels)

    @property
    def time_per_token(self) -> bool:
        # A transformer alone has no pipeline, so TI2V-5B is also known by its channels.
        return bool(self.pipeline.get("expand_timesteps")) or self.latent_channels == _TI2V_CHANNELS

    @property
    def vae_scale(self) -> int:
        return 16 if self.latent_channels == _TI2V_CHANNELS else 8

    def defaults(self) -> dict[str, Any]:
        """Wan 2.2 trains at the shift that it samples with."""
        if self.time_per_token:
            training = {"objective.shift": 5.0, "objective.first_frame_share": 0.5}
            return {"data.default_fps": 24.0, **training}
        keys = {"data.default_fps": 16.0, "model.boundary": self.pipeline.get("boundary_ratio")}
        if keys["model.boundary"] is not None:
            keys["objective.shift"] = published_sampling.of_experts(self.takes_first_frame)["shift"]
        return keys

    def activations(self) -> Activations:
        # With a timestep for each token, the six modulations are as large as the tokens.
        return Activations(13, 26, 46, 16) if self.time_per_token else Activations(13, 18, 30)

    def unsupported(self) -> str | None:
        if self.config.get("pos_embed_seq_len") is not None:
            return "it is conditioned on the last frame as well as the first"
        return None
