"""A checkpoint's predictors, and the budgets that its blocks had come to."""

from dataclasses import replace

import torch

from dsv_train.library.predictor_file import PredictorFile
from dsv_train.models.families import PREFIX, family_of
from dsv_train.models.signature import signature
from dsv_train.sparsity.schedule import NO_LIMIT, hindrance, in_warm_up
from dsv_train.training.checkpoint import Checkpoint
from dsv_train.training.saved_model import saved_stages


def collect_predictors(checkpoint: Checkpoint, part: str) -> PredictorFile:
    config, step = checkpoint.config, checkpoint.step + 1
    stages = saved_stages(checkpoint)
    ready = [hindrance(config.attention, step, s, 0, NO_LIMIT) is None for s in stages.states]
    sparse = [state.sparse for state in stages.states]
    if in_warm_up(config.attention, checkpoint.step):
        # The run ended with its warm-up, so no block has had its chance yet.
        sparse = ready
    model, layout, signatures = config.model, checkpoint.layout(part), []
    identity = {"class": "DiT", "blocks": model.blocks, "heads": model.heads}
    queries = [f"blocks.{n}.self_attention.q.weight" for n in range(model.blocks)]
    if model.pretrained:
        base = checkpoint.state["pretrained"]
        family = family_of(model.kind)(base["config"])
        identity, queries = family.identity, [PREFIX + name for name in family.query_weight_names]
        signatures.append(torch.tensor(base["signature"]))
    if not model.lora_rank:
        signatures.append(signature(checkpoint.read(part, {q: layout[q]})[q] for q in queries))
    return PredictorFile(
        model=identity,
        selection=replace(stages.config, density=stages.config.mean_density),
        projections=checkpoint.projections(),
        densities=torch.from_numpy(stages.densities()).where(torch.tensor(sparse)[:, None], 1),
        ready=torch.tensor(ready) | torch.tensor(sparse),
        signatures=torch.stack(signatures),
        harms=torch.from_numpy(stages.harms()),
    )
