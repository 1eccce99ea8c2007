defaults: [_common, _self_]

kind: multiclass
