# @package _global_
# The pathological myopia study's eight stages of atrophy.
defaults:
  - _pm
  - override /model: pm_fine
