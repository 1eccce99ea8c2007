# Lin et al., ICCV 2017.
defaults: [default, _self_]

_target_: fundus.training.losses.FocalLoss
gamma: 2.0
alpha: null
