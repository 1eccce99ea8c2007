defaults: [_common, _self_]

name: efficientnet_b0.ra_in1k
