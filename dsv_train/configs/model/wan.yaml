# @package _global_
# The model's shape and its encoders are those of the pipeline that `pretrained` names.
model:
  kind: wan
  pretrained: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
attention:
  predictor_start: factorised
data:
  frames: 17
trainer:
  micro_batch: 1
  recompute: keep_attention
  ema_decay: 0.0
optimizer:
  lr: 1.0e-5
objective:
  shift: 3.0
