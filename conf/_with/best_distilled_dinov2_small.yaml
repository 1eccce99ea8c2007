# @package _global_
defaults: [default_dinov2_small, _gentle_student]
