"""A Wan pipeline of diffusers that samples sparsely from an export.

python examples/wan_pipeline.py Wan-AI/Wan2.1-T2V-1.3B-Diffusers runs/wan/export "A cat" cat.webp
"""

import argparse

import torch
from diffusers import AutoencoderKLWan, WanPipeline

from dsv_train import sparsify_pipeline

parser = argparse.ArgumentParser()
for name in "pretrained", "export", "prompt", "output":
    parser.add_argument(name)
parser.add_argument("--size", type=int, nargs=3, default=(81, 480, 832), metavar=("T", "H", "W"))
parser.add_argument("--steps", type=int, default=50)
args = parser.parse_args()

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
vae = AutoencoderKLWan.from_pretrained(args.pretrained, subfolder="vae")
pipeline = WanPipeline.from_pretrained(args.pretrained, vae=vae, dtype=dtype).to(device)

sparsify_pipeline(pipeline, args.export)

size = dict(zip(("num_frames", "height", "width"), args.size, strict=True))
video = pipeline(args.prompt, **size, num_inference_steps=args.steps, output_type="pil").frames[0]
video[0].save(args.output, save_all=True, append_images=video[1:], duration=1000 // 16, loop=0)
