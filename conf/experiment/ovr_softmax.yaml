# @package _global_
# The one-versus-rest study's baseline: a single softmax model.
defaults:
  - _ovr
  - _self_
  - override /model: multiclass

model:
  classes: [normal, amd, dr, erm, glaucoma, rvo]
calibrate: false
