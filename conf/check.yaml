defaults:
  - _self_
  - datamodule: phantom
  - model: binary # the model whose exclusions are reported
  - preprocess: plain

out: null
against: null # a second cohort: a label table, a directory, or a datamodule name with against.path=
resamples: 1000
