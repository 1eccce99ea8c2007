# The default recipe, then domain adaptation to the unlabeled images of target.path.
defaults: [default, _self_]

stages:
  adapt:
    adapt: {repeats: 2}
    epochs: 2
    keep: last
    optimizer: {_target_: torch.optim.Adam, lr: 1e-4}
    schedule: {_target_: fundus.training.schedules.one_cycle}
