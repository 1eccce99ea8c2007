defaults: [_common, _self_]

name: vgg16.tv_in1k
