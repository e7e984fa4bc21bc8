"""`dsv plan`'s memory for each family, against a real step."""

import gc

import pytest
import torch

from dsv_train.models.wan.architecture import Architecture
from dsv_train.simulation.scenario import Clips
from tests.models.hunyuan15 import pipelines as hunyuan
from tests.models.hunyuan15.test_model import JointData, hunyuan_trainer
from tests.models.wan import pipelines as wan
from tests.models.wan.test_model import WanData, wan_trainer
from tests.parallel.peak_memory import peak_of, predict_peak
from tests.small_runs import take_steps

SIZES = {"num_layers": 3, "num_attention_heads": 8}


@pytest.mark.parametrize("recompute", ["none", pytest.param("all", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", ["wan", "ti2v", "hunyuan15"])
def test_predicted_memory_is_close_to_a_real_step(family, recompute, tmp_path, monkeypatch):
    keys = ["attention=dense", f"trainer.recompute={recompute}", "trainer.global_batch=1"]
    keys += ["trainer.ema_decay=0.9", "data.text_tokens=4"]
    if family == "hunyuan15":
        hunyuan.make_transformer(**SIZES, mlp_ratio=4).save_pretrained(tmp_path)
        trainer, data = hunyuan_trainer(tmp_path, *keys, data=JointData(((2, 32, 32),)))
    else:
        monkeypatch.setattr(Architecture, "TEXT_TOKENS", 4)  # Few beside the video's, as they are.
        wan.make_transformer(**SIZES, ffn_dim=512).save_pretrained(tmp_path)
        if family == "ti2v":
            (tmp_path / "model_index.json").write_text('{"expand_timesteps": true}')
        trainer, data = wan_trainer(tmp_path, *keys)[0], WanData(((2, 64, 64),))
    predicted = predict_peak(trainer.config, Clips(2048, 4, data.text_dim), sparse=False)
    assert predicted == pytest.approx(peak_of(trainer, data), rel=0.15)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["wan", "hunyuan15"])
def test_predicted_memory_falls_with_fp8_as_a_compiled_steps_does(family, tmp_path):
    pytest.importorskip("torchao")
    sizes = {"num_layers": 12, "num_attention_heads": 8}
    if family == "wan":
        wan.make_transformer(**sizes, ffn_dim=768).save_pretrained(tmp_path)
    else:
        hunyuan.make_transformer(**sizes, mlp_ratio=4).save_pretrained(tmp_path)

    def peaks(precision):
        gc.collect()
        before = torch.cuda.memory_allocated()
        keys = ["attention=dense", "trainer.recompute=none", "trainer.global_batch=1"]
        keys += ["trainer.compile=true", f"trainer.precision={precision}", "trainer.micro_batch=1"]
        if family == "wan":
            trainer, data = (
                wan_trainer(tmp_path, *keys, device="cuda")[0],
                WanData(((8, 128, 128),)),
            )
        else:
            data = JointData(((8, 64, 64),))
            trainer, _ = hunyuan_trainer(tmp_path, *keys, device="cuda", data=data)
        take_steps(trainer, 1, data)
        torch.cuda.reset_peak_memory_stats()
        take_steps(trainer, 1, data)
        predicted = predict_peak(trainer.config, Clips(32768, 4, data.text_dim), sparse=False)
        return predicted, torch.cuda.max_memory_allocated() - before

    predicted, real = (x / y for x, y in zip(peaks("fp8"), peaks("bf16"), strict=True))
    assert predicted == pytest.approx(real, abs=0.04)
