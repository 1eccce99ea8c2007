defaults: [_common, _self_]

kind: multiclass
classes: [diffuse_1, diffuse_2, diffuse_3, diffuse_4, patchy_1, patchy_2, patchy_3, patchy_4]
