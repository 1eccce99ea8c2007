# @package _global_
# The authors' fine-tuning: every layer, layer decay, and their base rate of 5e-3 scaled to a batch of 16.
preprocess: {size: 224}
recipe:
  stages:
    finetune: {keep_early: 0.0, layer_decay: 0.65, optimizer: {lr: 3.125e-4, weight_decay: 0.05}}
