defaults: [_public, _self_]

name: EyePACS
parts:
  - {sheet: trainlabels.csv, images: train}
  - {sheet: retinopathy_solution.csv, images: test, split: test}
path_pattern: "{patient}_{eye}"
rename: {level: grade}
rules: {dr: grade >= 1}
