defaults: [_common, _self_]

name: resnet101.a1_in1k
