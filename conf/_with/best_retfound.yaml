# @package _global_
defaults: [default_retfound, _self_]

recipe:
  members:
    second: # the DINOv2 keeps its own settings
      stages:
        finetune: {keep_early: 0.25, layer_decay: null, optimizer: {weight_decay: 0.01}}
