# @package _global_
defaults: [default_dinov2_small]
