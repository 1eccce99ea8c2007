defaults: [_common, _self_]

kind: joined
cohorts: {} # datamodule.cohorts.NAME=PATH, with its data keys under datamodule.cohorts.NAME
own_ids: []
