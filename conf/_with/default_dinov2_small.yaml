# @package _global_
# A transformer needs its own size, and a far lower rate, at which a new head would not learn.
preprocess: {size: 224}
recipe:
  stages:
    finetune: {head_lr: 1e-3, optimizer: {lr: 3e-5}}
