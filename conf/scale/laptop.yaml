# @package _global_
# Limits that reduce a study to about half an hour on two cores. An experiment may set its own.
scale: laptop
scales:
  laptop:
    size: 96
    batch_size: 16
    epochs: 3
    epoch_size: 512
    adaptation_size: 128
    decay_every: 2
    limit: {train: 4000, val: 300, test: 1000}
    relatives:
      resnet50: resnet18.a1_in1k
      resnet101: resnet18.a1_in1k
      resnet152: resnet18.a1_in1k
      vit_base_patch16_224: vit_tiny_patch16_224.augreg_in21k_ft_in1k
      regnety_160: regnety_002.pycls_in1k
      convnext_base: convnext_atto.d2_in1k
      convnext_tiny: convnext_atto.d2_in1k
      vgg16: vgg11.tv_in1k
