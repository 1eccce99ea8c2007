defaults: [_public, _self_]

name: DeepDRiD
parts:
  - {sheet: regular-fundus-training.csv, images: images}
  - {sheet: regular-fundus-validation.csv, images: images, split: val}
  - {sheet: challenge1_labels.xlsx, images: images, split: test}
columns: {image: image_id}
path_pattern: '(?P<patient>\d+)_(?P<eye>[lr])\d[^/]*$'
rename: {dr_level: grade, dr_levels: grade}
unread: [patient_dr_level, patient_id, image_path]
rules: {dr: grade >= 1}
