# Engelmann and Bernabeu, Nature Communications 2025. The file is a release of github.com/justinengelmann/RETFound_Green.
defaults: [_common, _self_]

name: vit_small_patch14_reg4_dinov2.lvd142m
title: RETFound-Green
weights: retfoundgreen_statedict.pth
arguments: {global_pool: avg, fc_norm: false}
mean: [0.5, 0.5, 0.5]
std: [0.5, 0.5, 0.5]
licence: its authors' Custom Non-Commercial Research Licence, so not for companies or industry-involved projects
pretrained_on: [ODIR, DDR, AIROGS]
