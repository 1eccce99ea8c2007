defaults: [_common, _self_]

kind: multiclass
classes: [normal, rvo, myopia, glaucoma, dr]
