ema:
  _target_: lightning.pytorch.callbacks.EMAWeightAveraging
  decay: 0.99 # averages about the last 100 steps
