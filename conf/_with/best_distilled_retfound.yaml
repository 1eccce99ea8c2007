# @package _global_
defaults: [best_retfound, _self_]

recipe:
  members:
    student:
      stages:
        finetune: {optimizer: {lr: 1e-4}}
