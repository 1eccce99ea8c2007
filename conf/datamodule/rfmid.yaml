defaults: [_public, _self_]

name: RFMiD
parts:
  - {sheet: "*rfmid_training_labels.csv", images: "*training*"}
  - {sheet: "*rfmid_validation_labels.csv", images: "*validation*", split: val}
  - {sheet: "*rfmid_testing_labels.csv", images: "*test*", split: test}
columns: {image: id}
rules:
  dr: dr == 1
  amd: armd == 1
  myopia: mya == 1
  rvo: brvo == 1 or crvo == 1
  erm: erm == 1
  tessellated: tsln == 1
  large_cup: odc == 1
  other: >-
    disease_risk == 1 and dr == 0 and armd == 0 and mya == 0 and brvo == 0 and crvo == 0 and erm == 0
    and tsln == 0 and odc == 0
