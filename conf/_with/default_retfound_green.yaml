# @package _global_
# The transformer's input size and low learning rate. The new head needs a higher head_lr.
preprocess: {size: 392}
recipe:
  stages:
    finetune: {head_lr: 1e-3, optimizer: {lr: 3e-5}}
