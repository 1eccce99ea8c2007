# @package _global_
# A smoke test: the whole pipeline in seconds, with no download. The model is not usable.
backbone: {name: test_resnet, pretrained: false}
preprocess: {size: 32}
recipe:
  stages:
    finetune: {epoch_size: null}
trainer: {max_epochs: 2}
resamples: 200
