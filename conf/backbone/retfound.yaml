# Zhou et al., Nature 2023. Hugging Face asks you to accept its terms and log in.
defaults: [_common, _self_]

name: vit_large_patch16_224.mae
title: RETFound
weights: hf-hub:YukunZhou/RETFound_mae_natureCFP/RETFound_mae_natureCFP.pth
licence: CC BY-NC 4.0, so not for commercial use
pretrained_on: [EyePACS]
arguments: {global_pool: avg}
drop_path: 0.2
