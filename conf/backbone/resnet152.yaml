defaults: [_common, _self_]

name: resnet152.a1_in1k
