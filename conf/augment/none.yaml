transforms: {}
