# As published in the paper's text, on its own data. Percentages are written as fractions.
table1: {Total: ["-", "-", "-", 6365]}
table2:
  Epochs between falls of the rate: [10]
  Factor of each fall: [0.1]
  Weight decay: [0.0001]
  Epochs: [100]
  Noise: [0.3]
table3: {"On": [0.9886 or 0.9896]}
table4: # the text gives the others only as distances from its own
  VGG: [0.0787 lower]
  ViT: [0.4425 lower]
  Swin-T: [0.4324 lower]
  EfficientNet: [0.0128 lower]
  ResNet-101 with noise: [0.9886 or 0.9896]
table5:
  ResNet-18: [0.003 lower]
  ResNet-50: [0.0015 lower]
  VGG: [0.0088 lower]
  ViT: [0.4294 lower]
  Swin-T: [0.3928 lower]
  EfficientNet: [0.0037 lower]
  ResNet-101: [0.9967 or 0.9963, "-", "-", "-", 0.9998]
table6: {tessellated: [0.9775], patchy: [0.9979]}
