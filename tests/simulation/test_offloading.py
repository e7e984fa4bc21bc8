"""`dsv plan` with the settings that save memory."""

import shlex

import numpy as np
import pytest
import torch

from dsv_train.configs.load import load_config
from dsv_train.errors import UserError
from dsv_train.models.wan.architecture import Architecture
from dsv_train.simulation.layout_search import forecast
from dsv_train.simulation.profile import Profile
from dsv_train.simulation.scenario import Clips, Scenario
from dsv_train.training.memory import transfers
from tests.models.wan.pipelines import TEXT_DIM, make_transformer
from tests.parallel.peak_memory import peak_of
from tests.simulation.test_simulation import plan  # noqa: F401
from tests.small_runs import RandomData
from tests.training.memory.lora_steps import lora_trainer

LORA = ["recipe=wan_14b_lora", "plan.gpus=1", "plan.tokens=32760"]
KEEP = "trainer.recompute=keep_attention"


@pytest.mark.parametrize(
    "machine, wanted",
    [
        ("plan.memory_gb=80", set()),
        # With the weights on the card a step takes 45 GB, and a plan fills 90% at most.
        ("plan.memory_gb=56", {"offload_activations"}),
        ("plan.memory_gb=48", {"offload_activations", "offload_weights"}),
        ("plan.memory_gb=24", {"offload_activations", "offload_weights"}),
        (
            "plan.memory_gb=24 plan.host_memory_gb=32",
            {"offload_activations", "offload_weights", "fp8_base"},
        ),
    ],
)
def test_a_plan_saves_no_more_than_the_machine_needs(plan, machine, wanted):  # noqa: F811
    text = plan(*LORA, *machine.split())
    words = shlex.split(text.splitlines()[-1])
    trainer = load_config(words[words.index("train") + 1 :]).trainer
    keys = ("offload_activations", "offload_weights", "fp8_base")
    assert {key for key in keys if getattr(trainer, key)} == wanted
    assert ("Host:" in text) == bool(wanted)


def test_a_host_with_too_little_memory_is_named(plan):  # noqa: F811
    with pytest.raises(UserError, match=r"more than plan\.host_memory_gb"):
        plan(*LORA, "plan.memory_gb=24", "plan.host_memory_gb=8")


def test_transfers_cost_time_only_where_the_clips_are_too_short_to_hide_them():
    def slowdown(tokens):
        configs = (
            load_config([*LORA, f"trainer.offload_weights={on}", KEEP]) for on in (True, False)
        )
        ours, plain = (
            forecast(Scenario(c, Clips(tokens), 1), Profile.unobserved()) for c in configs
        )
        return ours.time.total / plain.time.total

    assert slowdown(32760) == pytest.approx(1) and slowdown(1560) > 3


@pytest.mark.parametrize("fp8", [False, True])
def test_predicted_memory_is_close_to_an_offloaded_step(fp8, tmp_path, monkeypatch):
    on_host = []

    def allocate(self, like):
        """From numpy, so that torch's profiler sees only what a GPU would hold."""
        sizes = [len(chunk) for chunk in transfers._chunks_of(like)]
        self._chunks = [torch.from_numpy(np.empty(size, np.uint8)) for size in sizes]
        on_host.append(sum(sizes))

    monkeypatch.setattr(transfers.HostCopy, "__init__", allocate)
    monkeypatch.setattr(Architecture, "TEXT_TOKENS", 4)
    make_transformer(num_layers=8, num_attention_heads=8, ffn_dim=352).save_pretrained(tmp_path)
    keys = ["trainer.offload_weights=true", "trainer.offload_activations=true", "attention=dense"]
    keys += ["trainer.global_batch=1", "trainer.ema_decay=0.9", f"trainer.fp8_base={fp8}"]
    trainer, data = lora_trainer(tmp_path, *keys), RandomData(((2, 32, 32),), text_dim=TEXT_DIM)
    weights = sum(on_host)
    peak = peak_of(trainer, data) + sum(buffer.nbytes for buffer in trainer.model.buffers())
    predicted = forecast(Scenario(trainer.config, Clips(512, 4, TEXT_DIM), 1), Profile.unobserved())
    assert predicted.memory.total == pytest.approx(peak, rel=0.15)
    # `peak_of` takes two steps.
    assert predicted.host_memory == pytest.approx((weights + sum(on_host)) / 2, rel=0.02)
