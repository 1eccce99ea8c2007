# @package _global_
# The one-versus-rest study's five detectors, before adaptation.
defaults:
  - _ovr
  - ovr_detectors
  - _self_
  - override /recipe: ovr

thresholds: {rule: specificity_band, band: [0.8, 0.9], bands: {glaucoma: [0.8, 0.96]}}
