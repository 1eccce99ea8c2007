defaults: [_common, _self_]

name: vit_small_patch14_reg4_dinov2.lvd142m
