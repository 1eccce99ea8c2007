defaults: [_public, _self_]

name: APTOS 2019
parts:
  - {sheet: train.csv, images: train_images}
columns: {image: id_code}
rename: {diagnosis: grade}
rules: {dr: grade >= 1}
