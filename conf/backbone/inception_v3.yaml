defaults: [_common, _self_]

name: inception_v3.tv_in1k
