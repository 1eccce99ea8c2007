defaults:
  - _self_
  - _analysis
  - _thresholds

predictions: null
runs: null
out: null
encoding: utf-8
task: auto
ordered: false
roles: {}
