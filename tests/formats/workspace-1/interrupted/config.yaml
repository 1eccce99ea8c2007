resamples: 200
specificity: 0.9
prevalence: null
readers: []
subgroups: null
out: /srv/runs/interrupted
gallery: 0
figures: false
seed: 1
sweep: false
datamodule:
  split_seed: 0
  test_fraction: 0.2
  val_fraction: 0.4
  folds: 5
  fold: null
  label_map: {}
  max_lost: 0.05
  batch_size: 4
  num_workers: 0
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
model:
  kind: multilabel
  classes:
  - dr
  - amd
  ordered: false
  parents:
    diffuse: myopia
    diffuse_1: diffuse
    diffuse_2: diffuse
    diffuse_3: diffuse
    diffuse_4: diffuse
    patchy: myopia
    patchy_1: patchy
    patchy_2: patchy
    patchy_3: patchy
    patchy_4: patchy
  rest: null
  independent: false
  steps: {}
backbone:
  name: test_resnet
  pretrained: false
  dropout: 0.0
  arguments:
    channels:
    - 4
    - 4
    - 4
    - 4
    stem_width: 4
preprocess:
  size: 32
  crop: true
  pad: true
  resample: area
  steps: []
augment:
  transforms:
    HorizontalFlip:
      p: 0.5
    Affine:
      rotate:
      - -20
      - 20
      scale:
      - 0.95
      - 1.1
      keep_ratio: true
      p: 1.0
    MultiplicativeNoise:
      multiplier:
      - 0.95
      - 1.05
      per_channel: true
      p: 1.0
    RandomBrightnessContrast:
      brightness_limit: 0.0
      contrast_limit: 0.15
      p: 1.0
recipe:
  stages:
    finetune:
      epochs: 5
      train: all
      keep_early: 0.25
      balance: none
      patience: null
      optimizer:
        _target_: torch.optim.AdamW
        lr: 0.001
        weight_decay: 0.01
      schedule:
        _target_: fundus.training.schedules.one_cycle
        warmup: 0.15
      auxiliary: true
  members:
    main: {}
trainer:
  accelerator: auto
  devices: 1
  precision: auto
  compile: auto
  max_epochs: 2
  accumulate_grad_batches: 1
  gradient_clip_val: null
logger:
  kind: csv
  project: null
  entity: null
  mode: offline
  name: null
  group: null
launcher:
  kind: local
  parallel: auto
thresholds:
  rule: youden
  sensitivity: 0.9
  band:
  - 0.8
  - 0.9
  together: auto
  least_together: 0.7
  scarce_specificity: 0.95
chosen:
  members:
    main:
      backbone:
        name: test_resnet
        pretrained: false
        dropout: 0.0
        arguments:
          channels:
          - 4
          - 4
          - 4
          - 4
          stem_width: 4
      preprocess:
        size: 32
        crop: true
        pad: true
        resample: area
        steps: []
      augment:
        transforms:
          HorizontalFlip:
            p: 0.5
          Affine:
            rotate:
            - -20
            - 20
            scale:
            - 0.95
            - 1.1
            keep_ratio: true
            p: 1.0
          MultiplicativeNoise:
            multiplier:
            - 0.95
            - 1.05
            per_channel: true
            p: 1.0
          RandomBrightnessContrast:
            brightness_limit: 0.0
            contrast_limit: 0.15
            p: 1.0
      classes:
      - dr
      - amd
      stages:
        finetune:
          epochs: 2
          train: all
          keep_early: 0.0
          balance: none
          patience: null
          optimizer:
            _target_: torch.optim.AdamW
            lr: 0.001
            weight_decay: 0.01
          schedule:
            _target_: fundus.training.schedules.one_cycle
            warmup: 0.15
          auxiliary: true
