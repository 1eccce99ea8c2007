# @package _global_
# A smoke test: the whole pipeline in seconds, with no download. The model is not usable.
scale: smoke
scales:
  smoke:
    size: 32
    batch_size: 16
    epochs: 1
    epoch_size: 32
    adaptation_size: 16
    limit: {train: 400, val: 200, test: 200}
    resamples: 100
    pictures: false
    pretrained: false
    relatives:
      vit_base_patch16_224: test_vit
      convnext_base: test_convnext
      regnety_160: test_byobnet
      efficientnet_b0: test_efficientnet
      any: test_resnet
