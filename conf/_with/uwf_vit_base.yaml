# @package _global_
# The ultra-wide-field study's settings for its transformer.
preprocess: {size: 224}
datamodule: {batch_size: 32}
recipe:
  stages:
    finetune: {optimizer: {lr: 1e-4}}
