"""Real Wan pipelines of diffusers, tiny and with random weights, and runs that start from them."""

import diffusers
import torch
import transformers

from dsv_train.configs.load import load_config
from dsv_train.training.loop import train
from tests.data.test_encoders import VAES
from tests.small_runs import SPARSE_FROM_STEP_2

TEXT_DIM, IMAGE_DIM, IMAGE_TOKENS = 16, 8, 5
# 300 tokens. At this rate four steps move the weights by far more than any test's tolerance.
RUN = [*SPARSE_FROM_STEP_2, "attention.density=0.6", "attention.rank=8", "attention.guard_clips=1"]
RUN += ["data.frames=9", "data.height=160", "data.width=160", "data.validation_fraction=0.3"]
RUN += [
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


def save_pipeline(folder, from_image=False):
    parts = {"transformer": make_transformer(from_image)}
    parts["vae"] = diffusers.AutoencoderKLWan(**VAES["wan"][1] | {"base_dim": 2})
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
    kind(**parts).save_pretrained(folder)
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
