# @package _global_
# The pathological myopia study's five classes, with noise on the features.
defaults:
  - _pm
  - _self_
  - override /model: pm

backbone: {noise: 0.3}
