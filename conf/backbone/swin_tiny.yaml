defaults: [_common, _self_]

name: swin_tiny_patch4_window7_224.ms_in1k
