# @package _global_
# Trains in minutes on a laptop: a small network at a small image size, with its first half frozen.
defaults:
  - default@recipe
  - _self_
  - override /backbone: mobilenetv3

preprocess: {size: 192}
recipe:
  stages:
    finetune: {epochs: 3, keep_early: 0.45, epoch_size: [800, 10000]}
