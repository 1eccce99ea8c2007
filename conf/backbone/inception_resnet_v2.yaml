defaults: [_common, _self_]

name: inception_resnet_v2.tf_in1k
