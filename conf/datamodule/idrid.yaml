defaults: [_public, _self_]

name: IDRiD
parts:
  - {sheet: "*disease grading_training labels.csv", images: "*training set"}
  - {sheet: "*disease grading_testing labels.csv", images: "*testing set", split: test}
columns: {image: image name}
rename: {retinopathy grade: grade, risk of macular edema: oedema}
rules: {dr: grade >= 1}
