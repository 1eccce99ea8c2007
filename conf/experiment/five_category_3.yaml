# @package _global_
# Model 3: as model 2, with a head of linear, ReLU, dropout and linear.
defaults: [five_category_2, _self_]

backbone: {hidden: 512, dropout: 0.5}
