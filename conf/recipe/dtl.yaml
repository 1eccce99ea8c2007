# Class-balanced sampling with a decaying learning rate. The last epoch is selected.
members:
  main: {}
stages:
  finetune:
    epochs: 100
    train: all
    balance: sampling
    epoch_size: 7000
    keep: last
    optimizer: {_target_: torch.optim.Adam, lr: 1e-4}
    schedule: {_target_: fundus.training.schedules.step_decay, every: 10, factor: 0.7}
