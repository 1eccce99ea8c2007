# A label table from your own code. Any further key is an argument of _target_.
defaults: [_common, _self_]

kind: custom
_target_: null
