defaults:
  - _self_
  - _analysis
  - datamodule: phantom

bundle: null
run: null # the bundle's run directory; by default the bundle's parent directory
new_cohort: false # true states that the model has seen none of the patients to be scored
shared_ids: null # whether a patient id means the same person here and in that run
score_splits: null # default: [test] if the cohort has a split; every split of a public dataset
out: null
device: auto
gallery: 6
figures: true
