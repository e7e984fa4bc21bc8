"""LoRA steps of the whole Wan 14B on a GPU that is capped at 24 GB, against the uncapped step.

    python benchmarks/small_card.py OUT_DIR [--memory-gb 24] [--size 81 480 832] [KEY=VALUE ...]

The capped run is recipe=wan_14b_lora_24gb with the given keys. The uncapped one keeps everything on
the GPU in bf16, which takes about 70 GB. Weights are random, and are made as they are loaded. Both
runs take the same steps, so their losses should agree. On a CPU, `--tiny` rehearses the script.
"""

import argparse
import math
import resource
import tempfile
import zlib
from pathlib import Path
from typing import Any
from unittest.mock import patch

import diffusers
import torch
from torch import Tensor
from wan_step import DEVICE, TINY, cap_memory, peak_gb, record, time_trainer

from dsv_train.bench.steps import RandomData
from dsv_train.configs.load import load_config
from dsv_train.configs.schema import Config
from dsv_train.data import Batch
from dsv_train.models.families import WEIGHTS
from dsv_train.models.wan.architecture import Architecture
from dsv_train.models.weight_files import WeightFiles
from dsv_train.parallel.mesh import Mesh
from dsv_train.simulation.layout_search import forecast
from dsv_train.simulation.profile import Profile
from dsv_train.simulation.scenario import Clips, Scenario
from dsv_train.sparsity.steering import DENSE
from dsv_train.training.trainer import build_trainer
from dsv_train.training.validation import fixed_passes

UNCAPPED = ["trainer.offload_weights=false", "trainer.offload_activations=false"]
UNCAPPED += ["trainer.fp8_base=false", "trainer.precision=auto", "trainer.recompute=keep_attention"]


class RandomWeights(WeightFiles):
    """Stands in for 28 GB of files."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.shapes = {name: tuple(x.shape) for name, x in model.named_parameters()}

    def read(self, name: str, rows: int | None = None) -> Tensor:
        shape = self.shapes[name]
        generator = torch.Generator(DEVICE).manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(shape, generator=generator, device=DEVICE)
        if len(shape) == 1:
            return (0.02 * values + name.endswith("weight"))[:rows]
        return (values * math.prod(shape[1:]) ** -0.5)[:rows]


def measure(config: Config, clips: RandomData, batch: Batch, repeats: int) -> dict[str, Any]:
    trainer = build_trainer(config, Mesh(DEVICE), clips)
    figures = time_trainer(trainer, batch, repeats)
    # As the loss guard runs it: dense, and not compiled.
    with trainer.attention.stages.supposing(trainer.step, DENSE):
        fixed_passes(trainer, [batch], times_per_clip=1)
    tokens = math.prod(config.model.token_grid(clips.shapes[0]))
    planned = forecast(Scenario(config, Clips(tokens), 1), Profile.unobserved())
    return figures | {
        "guard_peak_gb": peak_gb(),
        "host_peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
        "planned_gb": planned.memory.total / 1e9,
        "planned_host_gb": planned.host_memory / 1e9,
        "planned_seconds": planned.time.total,
    }


def table(results: dict[str, Any]) -> str:
    capped, uncapped = results["capped"], results["uncapped"]
    rows = {
        "Seconds a step": "seconds",
        "Seconds by `dsv plan`": "planned_seconds",
        "Peak GB on the GPU": "peak_gb",
        "GB by `dsv plan`": "planned_gb",
        "Peak GB in a pass of the loss guard": "guard_peak_gb",
    }
    lines = [f"- {key}: {value}" for key, value in results["setup"].items()]
    lines += ["", "| | Capped | Uncapped |", "|---|---|---|"]
    for title, key in rows.items():
        cells = ["" if run[key] is None else f"{run[key]:.2f}" for run in (capped, uncapped)]
        lines.append(f"| {title} | {' | '.join(cells)} |")
    pairs = zip(capped["losses"], uncapped["losses"], strict=True)
    lines += [
        "",
        f"The capped step takes {capped['seconds'] / uncapped['seconds']:.2f} times as long.",
        f"The process peaked at {capped['host_peak_gb']:.1f} GB of host memory, and `dsv plan` "
        f"gives {capped['planned_host_gb']:.1f} GB for offloading.",
        f"The losses differ by at most {max(abs(a / b - 1) for a, b in pairs):.1e} of their value.",
    ]
    return "\n".join(lines) + "\n"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("keys", nargs="*", help="for the capped run, such as trainer.fp8_base=true")
    parser.add_argument("--memory-gb", type=float, default=24)
    parser.add_argument("--density", type=float, default=0.125)
    parser.add_argument("--size", type=int, nargs=3, default=(81, 480, 832), help="in pixels")
    parser.add_argument("--repeats", type=int, default=2, help="timed steps of each")
    parser.add_argument("--tiny", action="store_true")
    return parser.parse_intermixed_args()


def main() -> None:
    args = parse_arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    frames, height, width = args.size
    cells = (1 + (frames - 1) // 4, height // 8, width // 8)
    clips = RandomData((cells,), text_tokens=Architecture.TEXT_TOKENS)
    with torch.device("meta"):
        model = diffusers.WanTransformer3DModel(**TINY | {"num_layers": 3} if args.tiny else {})
    setup = {
        "device": torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU",
        "software": f"torch {torch.__version__}, diffusers {diffusers.__version__}",
        "model": f"{'A tiny Wan' if args.tiny else 'Wan 14B'} with random weights",
        "clip": f"{frames}x{height}x{width}, {math.prod(cells) // 4:,} tokens",
        "capped": " ".join([f"{args.memory_gb:g} GB, recipe=wan_14b_lora_24gb", *args.keys]),
    }
    results: dict[str, Any] = {"setup": setup}
    weights = patch("dsv_train.models.pretrained.WeightFiles", return_value=RandomWeights(model))
    with tempfile.TemporaryDirectory() as folder, weights:
        model.save_config(folder)
        Path(folder, f"{WEIGHTS}.safetensors").touch()
        keys = ["recipe=wan_14b_lora_24gb", f"model.pretrained={folder}"]
        keys += [f"attention.density={args.density}", "objective.caption_dropout=0"]
        keys += ["attention.warmup_steps=0", "attention.threshold=1e9", "attention.dispatch=always"]
        keys += [f"plan.memory_gb={args.memory_gb}", *args.keys]
        batch = clips.batch(DEVICE)
        for name, more, cap in ("capped", [], args.memory_gb), ("uncapped", UNCAPPED, math.inf):
            cap_memory(cap)
            figures = measure(load_config(keys + more), clips, batch, args.repeats)
            record(results, name, figures, args.out / "small_card.json")
    (args.out / "small_card.md").write_text(table(results))
    print(table(results))


if __name__ == "__main__":
    main()
