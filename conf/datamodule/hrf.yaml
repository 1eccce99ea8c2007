defaults: [_public, _self_]

name: HRF
path_pattern: '(?:^|/)\d+_(?P<label>h|g|dr)\.jpe?g$'
keywords: {h: normal, g: glaucoma}
