classes: [] # empty: the cohort's findings
ordered: false
rest: null
independent: false
steps: {}
parents:
  diffuse: myopia
  diffuse_1: diffuse
  diffuse_2: diffuse
  diffuse_3: diffuse
  diffuse_4: diffuse
  patchy: myopia
  patchy_1: patchy
  patchy_2: patchy
  patchy_3: patchy
  patchy_4: patchy
