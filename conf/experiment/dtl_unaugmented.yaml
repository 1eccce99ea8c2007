# @package _global_
# experiment=dtl without augmentation, so each image is sampled once per epoch.
defaults:
  - dtl
  - _self_
  - override /augment: none

recipe:
  stages:
    finetune: {balance: none, epoch_size: null}
