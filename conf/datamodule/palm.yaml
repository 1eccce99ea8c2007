defaults: [_public, _self_]

name: PALM
parts:
  - {sheet: "training/classification labels.xlsx", images: images}
  - {sheet: "validation/classification labels.xlsx", images: images, split: val}
  - {sheet: "testing/classification labels.xlsx", images: images, split: test}
columns: {image: imgname, label: null}
rules: {myopia: label == 1}
