# The learning rate decays tenfold every ten epochs.
members:
  main: {}
stages:
  finetune:
    epochs: 100
    train: all
    optimizer: {_target_: torch.optim.Adam, lr: 1e-3, weight_decay: 1e-4}
    schedule: {_target_: fundus.training.schedules.step_decay, every: 10, factor: 0.1}
