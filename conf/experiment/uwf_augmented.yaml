# @package _global_
# The ultra-wide-field study, with flips and rotation.
defaults:
  - uwf_raw
  - override /augment: flip_rotate
