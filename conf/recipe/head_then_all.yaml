# Train the head on a frozen backbone, then every layer.
members:
  main: {}
stages:
  head:
    epochs: 1
    train: head
    balance: none
    patience: null
    optimizer: {_target_: torch.optim.Adam, lr: 1e-3}
    schedule: {_target_: fundus.training.schedules.constant}
  finetune:
    epochs: 6
    train: all
    balance: none
    patience: null
    optimizer: {_target_: torch.optim.Adam, lr: 3e-4}
    schedule: {_target_: fundus.training.schedules.constant}
