# Repeated fine-tuning. Each stage resets the later blocks to their pretrained weights, and retains one more block.
members:
  main: {}
stages:
  finetune: &round
    epochs: 10
    balance: sampling
    optimizer: {_target_: torch.optim.Adam, lr: 1e-3}
    schedule: {_target_: fundus.training.schedules.one_cycle}
  rollback_1: {<<: *round, rollback_after: 0.2}
  rollback_2: {<<: *round, rollback_after: 0.4}
  rollback_3: {<<: *round, rollback_after: 0.6}
