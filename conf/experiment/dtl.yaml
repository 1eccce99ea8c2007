# @package _global_
# The transfer-learning study: Inception-ResNet-v2, fine-tuned on balanced, augmented epochs.
defaults:
  - override /backbone: inception_resnet_v2
  - override /preprocess: monochrome
  - override /augment: flip_rotate
  - override /recipe: dtl

preprocess: {size: 299}
datamodule: {batch_size: 256, test_fraction: 0.29, exclude_poor: [blurred, disc, macula]}
calibrate: false
thresholds: {rule: half}
scales:
  laptop: {epochs: 4, epoch_size: 640}
