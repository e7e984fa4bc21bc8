"""Real Wan pipelines of diffusers, tiny and with random weights, and runs that start from them."""

import diffusers
import torch
import transformers

from dsv_train.configs.load import load_config
from dsv_train.parallel.mesh import Mesh
from dsv_train.training.checkpoint import open_checkpoint
from dsv_train.training.loop import train
from dsv_train.training.trainer import build_trainer
from tests.data.encoders.test_encoders import VAES
from tests.small_runs import SPARSE_FROM_STEP_2, RandomData, load_checkpoint

TEXT_DIM, IMAGE_DIM, IMAGE_TOKENS = 16, 8, 5
# 300 tokens. At this rate four steps move the weights by far more than any test's tolerance.
RUN = [*SPARSE_FROM_STEP_2, "attention.rank=8", "attention.guard_clips=1"]
RUN += ["data.frames=9", "data.height=160", "data.width=160", "data.validation_fraction=0.3"]
RUN += [
    "attention.density=0.8",
    "attention.near_density=0.6",
    "trainer.steps=4",
    "optimizer.lr=0.01",
    "optimizer.warmup_steps=0",
    "trainer.precision=fp32",
]
RUN += ["checkpoint.every=2", "validation.videos=1", "sample.steps=2", "wandb.mode=disabled"]


def make_transformer(from_image=False, seed=0, **changes):
    torch.manual_seed(seed)
    config = {"num_layers": 2, "num_attention_heads": 3, "attention_head_dim": 16, "ffn_dim": 24}
    config |= {"in_channels": 4, "out_channels": 4, "text_dim": TEXT_DIM, "freq_dim": 16}
    if from_image:
        config |= {"in_channels": 12, "image_dim": IMAGE_DIM, "added_kv_proj_dim": 48}
    transformer = diffusers.WanTransformer3DModel(**config | changes)
    with torch.no_grad():
        for name, parameter in transformer.named_parameters():
            # Gains that are all 1 would hide a mix-up, and leave the attention nearly even.
            if "norm_q" in name or "norm_k" in name:
                parameter.uniform_(1, 2)
    return transformer


def save_pipeline(folder, from_image=False, **changes):
    """changes: other parts or settings of the pipeline."""
    parts = {"transformer": make_transformer(from_image)}
    # No narrower: the RMS norm of two channels is near zero at some pixels, and magnifies rounding.
    parts["vae"] = diffusers.AutoencoderKLWan(**VAES["wan"][1])
    pieces = [(piece, -1.0) for piece in ["<pad>", "</s>", "<unk>", "▁", *"abcdefghilmnoprstuvw&"]]
    parts["tokenizer"] = transformers.T5Tokenizer(pieces, extra_ids=0)
    sizes = {"vocab_size": 32, "d_model": TEXT_DIM, "d_kv": 8, "d_ff": 16, "num_heads": 2}
    config = transformers.UMT5Config(num_layers=1, **sizes)
    parts["text_encoder"] = transformers.UMT5EncoderModel(config)
    parts["scheduler"] = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    if from_image:
        sizes = {"hidden_size": IMAGE_DIM, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
        config = transformers.CLIPVisionConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
        parts["image_encoder"] = transformers.CLIPVisionModel(config)
        parts["image_processor"] = transformers.CLIPImageProcessor(size=8, crop_size=8)
    kind = diffusers.WanImageToVideoPipeline if from_image else diffusers.WanPipeline
    kind(**parts | changes).save_pretrained(folder)
    return folder


def load_pipeline(folder):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def load_transformer(folder):
    return diffusers.WanTransformer3DModel.from_pretrained(folder, subfolder="transformer")


def run_keys(pretrained, clips, run_dir):
    """Runs of one pipeline share a cache."""
    places = [f"data.path={clips}", f"data.cache={pretrained}.cache", f"run.dir={run_dir}"]
    return ["model=wan", f"model.pretrained={pretrained}", *places, *RUN]


def train_wan(pretrained, clips, run_dir, *overrides):
    config = load_config([*run_keys(pretrained, clips, run_dir), *overrides])
    assert train(config, torch.device("cpu")) == 0
    return run_dir


def sample_inputs(from_image=False):
    """For diffusers' transformer, on a grid of 3 x 9 x 13 tokens that no run has trained on."""
    torch.manual_seed(5)
    inputs = {"hidden_states": torch.randn(1, 12 if from_image else 4, 3, 18, 26)}
    inputs["timestep"] = torch.tensor([500.0])
    inputs["encoder_hidden_states"] = torch.randn(1, 512, TEXT_DIM)
    if from_image:
        inputs["hidden_states"][:, 4:8] = (torch.arange(3) == 0).view(3, 1, 1)
        inputs["encoder_hidden_states_image"] = torch.randn(1, IMAGE_TOKENS, IMAGE_DIM)
    return inputs


@torch.no_grad()
def velocity_of(run_dir, inputs, dense=False):
    """By the trainer's own model, as a resume would have it."""
    config, latents = open_checkpoint(run_dir).config, inputs["hidden_states"]
    data = RandomData((tuple(latents.shape[2:]),), text_dim=TEXT_DIM)
    trainer = build_trainer(config, Mesh(torch.device("cpu")), data)
    load_checkpoint(trainer, run_dir)
    layout = trainer.attention.prepare(config.model.token_grid(latents.shape[2:]))
    for module in trainer.attention.modules * dense:
        module.selector = None
    text = inputs["encoder_hidden_states"], torch.ones(1, 512) > 0
    images = latents[:, 8:], inputs.get("encoder_hidden_states_image")
    tokens = layout.to_tokens(latents[:, :4])
    velocity = trainer.model(tokens, inputs["timestep"] / 1000, *text, layout, *images)
    return layout.to_latents(velocity, config.model.patch)
