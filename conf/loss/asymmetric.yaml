# Ridnik et al., ICCV 2021.
defaults: [default, _self_]

_target_: fundus.training.losses.AsymmetricLoss
gamma_neg: 4.0
gamma_pos: 1.0
clip: 0.05
