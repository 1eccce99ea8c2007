# @package _global_
# The one-versus-rest detectors, adapted to half of the test patients without their labels, and distilled.
defaults:
  - ovr_initial
  - _self_
  - override /recipe: ovr_adapted

target: {test: true, share: 0.5}
