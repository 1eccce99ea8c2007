# @package _global_
# The ultra-wide-field study, with augmentation and contrast enhancement.
defaults:
  - uwf_augmented
  - override /preprocess: uwf
