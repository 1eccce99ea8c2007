# @package _global_
# Settings shared by the pathological myopia study's runs.
defaults:
  - override /backbone: resnet101
  - override /augment: flip_contrast_grey
  - override /recipe: pm

preprocess: {size: 224}
datamodule: {batch_size: 32, exclude_poor: [macula]}
calibrate: false
scales:
  laptop:
    size: 64
    epoch_size: 320
    relatives: {resnet50: resnet34.a1_in1k, resnet101: resnet50.a1_in1k} # three depths, as in the paper
