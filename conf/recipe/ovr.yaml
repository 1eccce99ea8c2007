# Rollback, then hard example mining of DR and RVO images for the AMD detector.
defaults: [rollback, _self_]

stages:
  hard:
    only_for: [amd]
    hard: {findings: [dr, rvo], share: 0.25, draws: 0.5}
    epochs: 3
    balance: sampling
    optimizer: {_target_: torch.optim.Adam, lr: 1e-4}
    schedule: {_target_: fundus.training.schedules.one_cycle}
