from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.small_runs import SPARSE_FROM_STEP_2, RandomData, small_trainer, take_steps
from tests.training.memory import lora_steps
from tests.training.memory.lora_steps import lora_trainer, results_of
from tests.training.memory.test_offloading import assert_same

DATA = RandomData(((4, 8, 10),))
KEYS = [*SPARSE_FROM_STEP_2, "attention.density=0.5", "trainer.global_batch=1", "model.blocks=3"]
KEYS += ["model.mlp_size=256"]


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls[op.overloadpacket.__name__] += 1
        return op(*args, **kwargs or {})


def work_of(mode, *overrides):
    """A sparse step's results, and the operators that it really ran."""
    trainer = small_trainer(*KEYS, f"trainer.recompute={mode}", *overrides, data=DATA)
    take_steps(trainer, 2, DATA)
    with Counting() as counting:
        return results_of(trainer, 0, DATA), counting.calls


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_kept_outputs_spare_each_block_its_summaries_and_one_product(compiled):
    torch.compiler.reset()
    (wanted, more), (results, fewer) = (
        work_of(mode, f"trainer.compile={compiled}") for mode in ("keep_attention", "keep_outputs")
    )
    assert_same(results, wanted)
    assert (more["summarise"], fewer["summarise"]) == (6, 3)
    assert sum(more[name] - fewer[name] for name in ("mm", "addmm")) == 3


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_in_fp8_they_spare_it_the_activation_too(compiled):
    pytest.importorskip("torchao")
    torch.compiler.reset()
    keys = [f"trainer.compile={compiled}", "trainer.precision=fp8"]
    (wanted, more), (results, fewer) = (
        work_of(mode, *keys) for mode in ("keep_attention", "keep_outputs")
    )
    assert_same(results, wanted)
    assert (more["activated_product"], fewer["activated_product"]) == (6, 3)


def test_an_fp8_mlps_output_can_wait_on_the_host():
    pytest.importorskip("torchao")
    offloaded, _ = work_of(
        "keep_outputs", "trainer.precision=fp8", "trainer.offload_activations=true"
    )
    assert_same(offloaded, work_of("none", "trainer.precision=fp8")[0])


@pytest.mark.parametrize("more", [[], ["trainer.offload_activations=true"]])
def test_kept_outputs_survive_the_adapter_that_is_added_to_them(base, more):
    kept = lora_trainer(base, "trainer.recompute=keep_outputs", *more)
    assert_same(results_of(kept), results_of(lora_trainer(base, "trainer.recompute=none")))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_compiled_blocks_give_the_same_gradients_with_kept_outputs(base, precision, device):
    pytest.importorskip("torchao")
    keys = ["trainer.compile=true", f"trainer.precision={precision}", "attention=dense"]
    data = RandomData(((1, 6, 10),), text_dim=lora_steps.DATA.text_dim)
    kept, plain = (
        results_of(lora_trainer(base, *keys, f"trainer.recompute={mode}", device=device), 0, data)
        for mode in ("keep_outputs", "none")
    )
    assert_same(kept, plain)
