# @package _global_
# The ultra-wide-field study: resized frames and nothing else.
defaults:
  - _self_
  - override /backbone: resnet152
  - override /preprocess: raw
  - override /augment: none
  - override /recipe: uwf

preprocess: {size: 512}
datamodule: {batch_size: 64, test_fraction: 0.1}
calibrate: false
thresholds: {rule: half}
