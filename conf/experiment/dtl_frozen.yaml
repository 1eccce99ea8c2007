# @package _global_
# experiment=dtl with a frozen backbone.
defaults: [dtl, _self_]

recipe:
  stages:
    finetune: {train: head}
