# @package _global_
# A small network that learns the synthetic images in about a minute, with no download.
backbone: {name: test_resnet, pretrained: false}
preprocess: {size: 96}
recipe:
  stages:
    finetune: {epochs: 15, epoch_size: null, optimizer: {lr: 4e-3}}
