# The groups hold presets. Every other default is in the classes that schema.py names.
defaults:
  - _self_
  - model: tiny
  - attention: dsv
  - optional data: null
  - optional recipe: null

wandb:
  mode: ${oc.env:WANDB_MODE,online}
