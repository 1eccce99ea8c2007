# @package _global_
defaults: [default_retfound, _self_]

recipe:
  stages:
    finetune: {keep_early: 0.45}
