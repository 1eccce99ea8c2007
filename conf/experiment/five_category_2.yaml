# @package _global_
# Model 2: the black border removed, and the field padded to a square.
defaults:
  - five_category_1
  - override /preprocess: plain
