# One fine-tuning stage with a one-cycle schedule. keep_early is the fraction of frozen blocks.
members:
  main: {}
stages:
  finetune:
    epochs: 5
    epoch_size: [800, 100000]
    auxiliary: true
    train: all
    keep_early: 0.25
    balance: none
    patience: null
    optimizer: {_target_: torch.optim.AdamW, lr: 1e-3, weight_decay: 0.01}
    schedule: {_target_: fundus.training.schedules.one_cycle, warmup: 0.15}
