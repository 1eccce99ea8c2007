defaults:
  - _self_
  - datamodule: null # a cohort for a t-SNE plot, instead of images

bundle: null
images: null
out: null
device: auto
methods: [gradcam, lime, features]
classes: [] # empty: the most probable classes
lime_samples: 300
color_by: [label]
