# @package _global_
# Settings shared by the one-versus-rest study's runs.
defaults:
  - override /backbone: resnet50
  - override /augment: flip_rotate
  - override /recipe: rollback

preprocess: {size: 512, steps: [circular_mask]}
datamodule: {batch_size: 32, val_fraction: 0.216, test_last_year: true}
scales:
  laptop: {epochs: 1, epoch_size: 320, adaptation_size: 64, limit: {val: 400}}
