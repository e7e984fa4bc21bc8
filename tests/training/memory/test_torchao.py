"""fp8 products, which a CPU emulates, and the 8-bit optimiser."""

import copy
import gc
from contextlib import closing

import pytest
import torch
from diffusers.models.attention import FeedForward

from dsv_train.configs.load import load_config
from dsv_train.models.dit_block import SwiGLU
from dsv_train.models.model_config import ModelConfig
from dsv_train.parallel.fsdp import local
from dsv_train.parallel.mesh import Mesh
from dsv_train.training.checkpoint import Saver, take_snapshot
from dsv_train.training.determinism import deterministic
from dsv_train.training.optimizer import is_quantised
from dsv_train.training.trainer import build_trainer
from dsv_train.training.validation import fixed_passes
from tests.models.hunyuan15.pipelines import make_transformer
from tests.models.hunyuan15.test_model import JointData
from tests.ranks import run_on_ranks
from tests.small_runs import RandomData, load_checkpoint, small_trainer, take_steps, weights_of
from tests.training.memory import lora_steps
from tests.training.memory.lora_steps import lora_trainer, results_of
from tests.training.memory.test_recomputation import Counting
from tests.training.test_compile import compile_with

pytest.importorskip("torchao")

DATA = RandomData(((2, 5, 7),))  # 70 tokens, which fp8 products must pad.
FP8, BF16 = "trainer.precision=fp8", "trainer.precision=bf16"
EIGHT_BITS = ["attention=dense", "optimizer.kind=adamw8bit"]


def gradient_error(results, wanted):
    ours, theirs = (torch.cat([x.flatten() for x in r[1].values()]) for r in (results, wanted))
    return ((ours - theirs).norm() / theirs.norm()).item()


def first_gradients(*overrides, device="cpu"):
    trainer = small_trainer("attention=dense", *overrides, data=DATA, device=device)
    return results_of(trainer, 0, DATA)


def test_fp8_products_give_nearly_the_gradients_of_bf16(device):
    results, wanted = (first_gradients(key, device=device) for key in (FP8, BF16))
    assert results[0] == pytest.approx(wanted[0], rel=0.02)
    assert 0.02 < gradient_error(results, wanted) < 0.25


@pytest.mark.parametrize("family", ["wan", "hunyuan15"])
def test_so_do_those_of_a_whole_fine_tune(family, base, tmp_path):
    folder, data = base, RandomData(((1, 6, 10),), text_dim=lora_steps.DATA.text_dim)
    if family == "hunyuan15":
        folder, data = tmp_path, JointData()
        make_transformer(mlp_ratio=2).save_pretrained(folder)
    keys = [f"model={family}", f"model.pretrained={folder}", "objective.caption_dropout=0"]
    keys += ["attention=dense", "trainer.recompute=keep_outputs", "trainer.global_batch=2"]

    def work_in(precision):
        trainer = build_trainer(load_config([*keys, precision]), Mesh(torch.device("cpu")), data)
        with Counting() as counting:
            return results_of(trainer, 0, data), counting.calls

    (results, calls), (wanted, _) = work_in(FP8), work_in(BF16)
    # For each MLP, three layers share an input, and run twice.
    assert calls["cast_both_ways"] == 6 * calls["activation_gradients"] > 0
    assert 0 < gradient_error(results, wanted) < 0.25


def exact_mlp(gated, device, width=96):
    torch.manual_seed(0)
    mlp = SwiGLU(ModelConfig(heads=width // 32, head_size=32, mlp_size=208))
    if not gated:
        mlp = FeedForward(width, inner_dim=208, activation_fn="gelu-approximate")
    return mlp.to(device, torch.bfloat16)


def ours_and_torchaos(layers, device):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    from dsv_train.training.memory.fp8_products import multiply_in_fp8

    ours = copy.deepcopy(layers)
    multiply_in_fp8(ours)
    config = Float8LinearConfig(pad_inner_dim=True, emulate=device.type == "cpu")
    return ours, convert_to_float8_training(copy.deepcopy(layers), config=config)


def both_passes(layers, x, grad):
    out = layers(x.requires_grad_())
    return out, *torch.autograd.grad(out, (x, *layers.parameters()), 1e-5 * grad)


def assert_as_exact(ours, theirs, exact, x, grad, part=slice(None)):
    """part: the tokens on which the input's gradient is compared."""
    results = [list(both_passes(each, x, grad)) for each in (ours, theirs)]
    results.append(list(both_passes(exact.double(), x.double(), grad.double())))
    for each in results:
        each[1] = each[1][:, part]
    for a, b, true in zip(*results, strict=True):
        assert (a - true).norm() < 1.15 * (b - true).norm()


@pytest.mark.parametrize("tokens", [70, 256])
def test_a_layer_in_fp8_gives_the_results_of_torchaos_own(tokens, device):
    torch.manual_seed(0)
    layer = torch.nn.Sequential(torch.nn.Linear(80, 144)).to(device, torch.bfloat16)
    x, grad = (torch.randn(2, tokens, n).to(device, torch.bfloat16) for n in (80, 144))
    ours, theirs = (both_passes(each, x, grad) for each in ours_and_torchaos(layer, device))
    for a, b in zip(ours, theirs, strict=True):
        # A tenth of the error of fp8 itself.
        assert (a - b).float().norm() < 0.004 * b.float().norm()


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("gated", [False, True])
def test_an_mlp_in_fp8_is_as_exact_as_torchaos_layers(gated, compiled, device):
    torch.compiler.reset()
    exact = exact_mlp(gated, device)
    ours, theirs = ours_and_torchaos(exact, device)
    ours = torch.compile(ours, fullgraph=True) if compiled else ours
    for tokens in 70, 256, 301:
        x, grad = torch.randn(2, 2, tokens, 96).to(device, torch.bfloat16)
        assert_as_exact(ours, theirs, exact, x, grad)


@pytest.mark.parametrize("gated", [False, True])
def test_an_mlps_small_gradients_survive_beside_outliers(gated, device):
    exact = exact_mlp(gated, device, width=2048)
    x, grad = torch.randn(2, 1, 256, 2048).to(device, torch.bfloat16)
    x[:, :32] *= 30
    grad[:, 32:128] *= 3e4
    assert_as_exact(*ours_and_torchaos(exact, device), exact, x, grad, part=slice(128, None))


@pytest.mark.parametrize("gated", [False, True])
def test_an_mlps_gradients_are_not_clipped_where_they_reach_their_bound(gated, device):
    exact = exact_mlp(gated, device)
    last = next(p for p in exact.parameters() if p.shape == (96, 208))
    with torch.no_grad():
        last[:, 0] *= 30
    # Every token's gradient points along the last layer's longest column.
    x = torch.randn(96).expand(1, 16, 96).to(device, torch.bfloat16)
    grad = last[:, 0].detach().expand_as(x)
    for first in (p for p in exact.parameters() if p.shape == (208, 96)):
        first.data[0] = 0.1 * x[0, 0]
    ours = both_passes(ours_and_torchaos(exact, device)[0], x, grad)
    true = both_passes(exact.double(), x.double(), grad.double())
    for a, b in zip(ours, true, strict=True):
        # e5m2 rounds by up to an eighth.
        assert (a.double().norm() / b.norm()).item() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("value", [0, torch.nan, torch.inf])
@pytest.mark.parametrize("gated", [False, True])
def test_an_mlps_gradients_are_finite_only_if_its_outputs_was(gated, value, device):
    ours, _ = ours_and_torchaos(exact_mlp(gated, device), device)
    x, grad = torch.randn(2, 1, 70, 96).to(device, torch.bfloat16)
    grad.zero_()[0, 69, 47] = value
    for each in both_passes(ours, x, grad)[1:]:
        assert each.isfinite().all() == (value == 0)


def test_passes_without_gradients_stay_in_bf16():
    trainers = [small_trainer("attention=dense", key, data=DATA) for key in (FP8, BF16)]
    losses = [fixed_passes(each, [DATA.batch([0], DATA.shapes[0])], 1).loss for each in trainers]
    assert losses[0] == losses[1]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_fp8_blocks_share_one_compiled_graph(backend, device, monkeypatch):
    counter = compile_with(backend, monkeypatch)
    keys = [FP8, "trainer.compile=true", "trainer.recompute=keep_attention"]
    results = first_gradients(*keys, device=device)
    assert counter.frame_count == 1
    assert 0.02 < gradient_error(results, first_gradients(BF16, device=device)) < 0.25


def test_compiled_queries_keys_and_values_share_one_cast(monkeypatch):
    compile_with("aot_eager", monkeypatch)
    keys = ["attention=dense", FP8, "trainer.global_batch=1", "model.blocks=2"]
    casts = []
    for compiled in False, True:
        trainer = small_trainer(*keys, f"trainer.compile={compiled}", data=DATA)
        take_steps(trainer, 1, DATA)
        with Counting() as counting:
            results_of(trainer, 0, DATA)
        casts.append(counting.calls["cast_both_ways"])
    assert casts == [6, 2]


def test_recomputed_blocks_hold_no_cast_between_their_passes(device, monkeypatch):
    compile_with("aot_eager", monkeypatch)
    keys = ["attention=dense", FP8, "trainer.compile=true", "trainer.recompute=all"]
    trainer, held = small_trainer(*keys, data=DATA, device=device), []
    take_steps(trainer, 1, DATA)

    def look(*_):
        gc.collect()
        tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor]
        held.append(sum(x.dtype == torch.float8_e4m3fn for x in tensors))

    trainer.model.patch_in.register_forward_hook(look)
    trainer.model.patch_out.register_forward_hook(look)
    results_of(trainer, 0, DATA)
    assert held[1] <= held[0]


@pytest.mark.gpu
def test_fp8_runs_compiled_and_sparse_on_clips_of_several_shapes(base):
    keys = ["trainer.compile=true", "trainer.offload_weights=true"]
    results = [results_of(lora_trainer(base, *keys, key, device="cuda"), 3) for key in (FP8, BF16)]
    assert results[0][0] == pytest.approx(results[1][0], rel=0.03)


def test_fp8_products_take_offloaded_weights(base):
    data = RandomData(((1, 6, 10),), text_dim=lora_steps.DATA.text_dim)
    keys = [FP8, "attention=dense", "trainer.global_batch=1"]
    results = [
        results_of(lora_trainer(base, *keys, f"trainer.offload_weights={on}"), 0, data)
        for on in (False, True)
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@torch.compiler.set_stance("force_eager")
def test_8_bit_moments_follow_those_of_adamw():
    trainers = [small_trainer(*keys, data=DATA) for keys in (EIGHT_BITS, EIGHT_BITS[:1])]
    before = weights_of(trainers[0])
    for trainer in trainers:
        take_steps(trainer, 4, DATA)
    ours, theirs = (
        torch.cat([(x - before[name]).flatten() for name, x in weights_of(trainer).items()])
        for trainer in trainers
    )
    assert 0 < (ours - theirs).norm() / theirs.norm() < 0.05
    moments = [x for state in trainers[0].optimizer.state.values() for x in state.values()]
    quantised = sum(local(x).codes.numel() for x in moments if is_quantised(x))
    assert quantised > 0.8 * sum(x.numel() for x in moments)


def resumed_and_unbroken(folder, keys, device="cpu"):
    unbroken, resumed = (
        small_trainer(*keys, f"run.dir={folder}", data=DATA, device=device) for _ in range(2)
    )
    with closing(Saver(unbroken)) as saver:
        take_steps(unbroken, 2, DATA)
        saver.save(take_snapshot(unbroken))
        saver.wait()
    load_checkpoint(resumed, folder)
    for trainer in (resumed, unbroken):
        take_steps(trainer, 2, DATA)
    return weights_of(resumed), weights_of(unbroken)


@torch.compiler.set_stance("force_eager")
def resume_eagerly(folder, *keys):
    return resumed_and_unbroken(folder, [*EIGHT_BITS, *keys])


def test_an_8_bit_run_resumes_exactly_and_as_plain_adamw(tmp_path):
    torch.testing.assert_close(*resume_eagerly(tmp_path), rtol=0, atol=0)
    plain = small_trainer("attention=dense", data=DATA)
    load_checkpoint(plain, tmp_path)
    assert all(state["exp_avg_sq"].any() for state in plain.optimizer.state.values())


@pytest.mark.slow
def test_sharded_fp8_and_8_bit_moments_resume_exactly(tmp_path):
    weights = run_on_ranks(2, resume_eagerly, tmp_path, FP8)[0]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.slow
def test_the_compiled_8_bit_update_resumes_exactly(tmp_path, device):
    with deterministic(True):
        weights = resumed_and_unbroken(tmp_path, EIGHT_BITS, device)
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.slow
def test_compiled_fp8_blocks_take_clips_of_several_shapes(monkeypatch):
    """The padding to a multiple of 16 tokens must not tie a graph to one length."""
    counter = compile_with("aot_eager", monkeypatch)
    data = RandomData(((2, 5, 7), (2, 4, 8), (1, 5, 9), (3, 3, 7), (1, 7, 7)))
    keys = ["attention=dense", "trainer.global_batch=1", "trainer.recompute=keep_attention"]
    compiled, eager = (
        take_steps(small_trainer(*keys, FP8, *more, data=data), 5, data)
        for more in (["trainer.compile=true"], [])
    )
    assert [row["loss"] for row in compiled] == pytest.approx([row["loss"] for row in eager], 0.03)
    assert counter.frame_count <= 3
