import pytest
import torch

from dsv_train.training.step import accumulate_gradients
from tests.small_runs import DATA, SPARSE_FROM_STEP_2, RandomData, small_trainer, take_steps
from tests.training.memory.lora_steps import results_of

pytestmark = pytest.mark.gpu
BF16 = [*SPARSE_FROM_STEP_2, "model.head_size=128", "trainer.precision=bf16"]


@pytest.mark.parametrize("attention", ["dsv", "dsv_paper", "window"])
def test_a_sparse_bf16_step_that_keeps_every_key_matches_a_dense_fp32_one(attention, device):
    sparse = small_trainer(f"attention={attention}", *BF16, "attention.density=1", device=device)
    dense = small_trainer("attention=dense", "model.head_size=128", device=device)
    ours, exact = take_steps(sparse, 2)[1], take_steps(dense, 2)[1]
    assert ours["sparse_blocks"] == 2
    assert ours["loss"] == pytest.approx(exact["loss"], rel=0.01)
    assert ours["grad_norm"] == pytest.approx(exact["grad_norm"], rel=0.03)


def test_the_host_does_not_wait_inside_the_passes_of_an_observed_sparse_step(device):
    keys = ["attention.observe_every=1", "attention.density=0.5"]
    trainer = small_trainer(*BF16, *keys, device=device)
    take_steps(trainer, 2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.attention.begin_step(3)
        loss = accumulate_gradients(trainer, DATA.batches(trainer))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
    assert trainer.attention.end_step(finite=True)["sparse_blocks"] == 2


@pytest.mark.parametrize("precision, error", [("bf16", 0.05), ("fp8", 0.25)])
def test_every_compiled_gradient_is_the_eager_one_on_a_long_clip(precision, error, device):
    """Inductor fuses reductions differently from 4,096 tokens and 5 x 2^20 values up."""
    if precision == "fp8":
        pytest.importorskip("torchao")
    data = RandomData(((15, 30, 30),))
    keys = ["attention=dense", "model.heads=4", "model.head_size=128", "trainer.global_batch=1"]
    keys += [f"trainer.precision={precision}"]
    compiled, eager = (
        results_of(small_trainer(*keys, *more, data=data, device=device), 0, data)[1]
        for more in (["trainer.compile=true"], [])
    )
    for name, gradient in eager.items():
        if "cross_attention" not in name:  # With a caption of one token, most of those are zero.
            assert (compiled[name] - gradient).norm() <= error * gradient.norm(), name


def test_dense_attention_is_cudnn_on_hopper(device):
    if torch.cuda.get_device_capability(device) != (9, 0):
        pytest.skip("needs a Hopper GPU")
    trainer = small_trainer("attention=dense", *BF16, device=device)
    outputs = []
    trainer.attention.modules[0].register_forward_hook(lambda _, __, out: outputs.append(out))
    take_steps(trainer, 1)
    assert "Cudnn" in outputs[0].grad_fn.name()
