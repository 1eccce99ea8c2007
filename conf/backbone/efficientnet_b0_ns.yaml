# With the weights of Noisy Student (Xie et al., CVPR 2020).
defaults: [_common, _self_]

name: tf_efficientnet_b0.ns_jft_in1k
