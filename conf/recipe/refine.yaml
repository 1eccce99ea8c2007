# For init=: short fine-tuning at a low learning rate on a new site's patients.
defaults: [default, _self_]

stages:
  finetune:
    epochs: 3
    optimizer: {lr: null} # null: a fifth of the bundle's training learning rate
