# For init=: refit calibration and thresholds, and keep the weights.
members:
  main: {}
stages: {}
