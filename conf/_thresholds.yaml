thresholds:
  rule: referral
  sensitivity: null # 0.8 for rule=referral, 0.9 for rule=sensitivity
  detector_sensitivity: 0.7
  band: [0.8, 0.9]
  bands: {}
  together: auto
  least_together: 0.7
  scarce_specificity: 0.95
