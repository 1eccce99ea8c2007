# Train every layer at a constant learning rate.
members:
  main: {}
stages:
  finetune:
    epochs: 100
    train: all
    optimizer: {_target_: torch.optim.SGD, lr: 1e-3, momentum: 0.9}
    schedule: {_target_: fundus.training.schedules.constant}
