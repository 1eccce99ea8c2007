early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: null # the metric that selects the epoch
  patience: 3
  min_delta: 0.0
