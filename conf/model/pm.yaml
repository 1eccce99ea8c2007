defaults: [_common, _self_]

kind: multiclass
classes: [normal, tessellated, diffuse, patchy, other]
rest: other
