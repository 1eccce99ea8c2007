# @package _global_
# Transformer learning rates for the student of recipe=best_distilled.
recipe:
  members:
    student:
      stages:
        finetune: {head_lr: 2e-4, optimizer: {lr: 1e-5}}
