resamples: 200
specificity: 0.9
prevalence: null
readers: []
subgroups: null
out: /srv/evaluation
gallery: 0
figures: false
bundle: /srv/runs/finished/bundle
run: null
device: auto
datamodule:
  split_seed: 0
  test_fraction: 0.2
  val_fraction: 0.15
  folds: 5
  fold: null
  label_map: {}
  max_lost: 0.05
  batch_size: 16
  num_workers: auto
  findings: null
  kind: table
  path: /srv/cohort/phantoms.csv
  images: null
  encoding: utf-8
  columns:
    image: image
    patient: patient
    label: label
    split: split
    eye: eye
    date: date
    site: site
  patient_pattern: ([^/]+?)[ _-](?:left|right|od|os|le|re|l|r)(?![a-z])[^/]*$
