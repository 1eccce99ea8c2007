defaults:
  - _self_
  - _analysis
  - _thresholds
  - datamodule: phantom
  - model: binary
  - backbone: efficientnet_b0_ns
  - preprocess: plain
  - augment: default
  - recipe: default
  - loss: default
  - mixing: none
  - callbacks: none
  - trainer: auto
  - logger: csv
  - launcher: local
  - scale: paper
  - experiment: null
  - optional _with: ${recipe}_${backbone} # overrides for one combination of recipe and backbone

out: null # default: runs/<overrides>
init: null # a bundle to start from
run: null # the bundle's run directory; by default the bundle's parent directory
new_cohort: false # true states that the bundle has seen none of these patients
shared_ids: null # whether a patient id means the same person here and in that run
score_test: true
seed: 0
gallery: 6
figures: true
calibrate: true
metrics: {} # additional torchmetrics, by name
monitor: val/auroc # the logged metric that selects each stage's epoch
monitor_mode: auto
target: # unlabeled images for domain adaptation and distillation
  path: null
  test: false
  share: 1.0
