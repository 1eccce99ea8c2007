# @package _global_
# A network for each disease, each with its own preprocessing.
defaults:
  - override /model: ovr

model:
  independent: true
  steps:
    dr: [circular_mask, clahe]
    glaucoma: [circular_mask, clahe]
preprocess:
  steps: [circular_mask]
