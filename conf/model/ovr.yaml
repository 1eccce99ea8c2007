defaults: [_common, _self_]

kind: multilabel
classes: [amd, dr, erm, glaucoma, rvo]
