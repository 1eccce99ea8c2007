defaults: [_common, _self_]

name: regnety_160.pycls_in1k
