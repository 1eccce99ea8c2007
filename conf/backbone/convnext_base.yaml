defaults: [_common, _self_]

name: convnext_base.fb_in1k
