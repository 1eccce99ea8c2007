defaults: [_public, _self_]

name: Messidor-2
parts:
  - {sheet: messidor_data.csv, images: images}
pairs: messidor-2.csv
columns: {image: image_id}
rename: {adjudicated_dr_grade: grade, adjudicated_dme: oedema}
rules: {dr: grade >= 1}
ungradable: adjudicated_gradable == 0
