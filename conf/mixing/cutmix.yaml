# Yun et al., ICCV 2019.
_target_: torchvision.transforms.v2.CutMix
alpha: 1.0
