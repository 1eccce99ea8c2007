defaults: [_common, /_patients@_here_, _self_]

kind: table
path: null
images: null
encoding: utf-8
tab: null
findings: null
rules: {}
ungradable: null
sides: {}
patient_labels: false
path_pattern: null
missing_ids: null # exclude or separate, for rows with a blank or placeholder patient id
id_format: null # ignore_zeros (007 is 7) or verbatim (ids are not validated)
columns:
  image: image
  patient: patient
  label: label
  split: split
  eye: eye
  date: date
  site: site
