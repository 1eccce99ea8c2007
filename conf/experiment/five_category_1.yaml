# @package _global_
# The five-category study's model 1: the whole frame, and a linear head.
defaults:
  - override /model: five_category
  - override /backbone: resnet50
  - override /preprocess: raw
  - override /augment: none
  - override /recipe: head_then_all

preprocess: {size: 224}
datamodule: {batch_size: 32, limit: {per_label: 400}}
recipe:
  stages:
    head: {epochs: 5}
    finetune: {epochs: 20}
calibrate: false
scales:
  laptop: {size: 128, epoch_size: 768}
