defaults: [table, _self_]

kind: public
patient_pattern: null
