# An ensemble of three seeds of the run's backbone and a DINOv2, with horizontal-flip test-time augmentation.
defaults: [default, _self_]

members:
  main: {mirrored: true}
  second:
    mirrored: true
    backbone: {name: vit_small_patch14_reg4_dinov2.lvd142m}
    preprocess: {size: 224}
    stages:
      finetune: {epochs: 3, head_lr: 1e-3, optimizer: {lr: 3e-5}}
  third: {mirrored: true}
  fourth: {mirrored: true}
