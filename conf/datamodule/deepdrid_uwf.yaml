defaults: [deepdrid, _self_]

parts:
  - {sheet: ultra-widefield-training.csv, images: images}
  - {sheet: ultra-widefield-validation.csv, images: images, split: val}
  - {sheet: challenge3_labels.xlsx, images: images, split: test}
rename: {uwf_dr_levels: grade}
ungradable: grade == 5
