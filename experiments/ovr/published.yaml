# As published, on the paper's own data. Percentages are written as fractions.
table1:
  Images: [43227, 33895, 9332]
  Patients: [25905, 20498, 5407]
  Age: [53.38 (SD 10.97), 52.13 (SD 10.75), 56.71 (SD 10.79)]
  Female, in images: [16365, 12702, 3663]
  Right eyes: [22348, 17543, 4805]
  Abnormal: [23613, 18209, 5404]
  AMD: [13471, 10485, 2986]
  ERM: [2599, 1998, 601]
  DR: [5441, 4045, 1396]
  RVO: [1166, 930, 236]
  Glaucoma: [949, 763, 186]
table2: {Images: [11707], Abnormal: [1327], AMD: [857], ERM: [176], DR: [103], RVO: [69], Glaucoma: [122]}
table3:
  Before adaptation: ["-", "-", "-", "-", "-", 0.952]
  Adapted, transductive, by the paper's rounds:
    - 0.9432 (0.9323 to 0.9541)
    - 0.9621 (0.9402 to 0.9839)
    - 0.9816 (0.9713 to 0.9919)
    - 0.9727 (0.9535 to 0.9920)
    - 0.9612 (0.9354 to 0.9870)
    - 0.964 (0.947 to 0.982)
table4:
  Adapted, transductive, by the paper's rounds:
    - 0.8917 (0.8706 to 0.9127)
    - 0.9117 (0.8598 to 0.9635)
    - 0.9430 (0.9127 to 0.9733)
    - 0.9423 (0.8905 to 0.9941)
    - 0.8605 (0.7963 to 0.9246)
    - 0.9098 (0.8660 to 0.9536)
table5:
  Adapted, transductive, by the paper's rounds:
    - 0.8624 (0.8404 to 0.8844)
    - 0.8945 (0.8338 to 0.9552)
    - 0.9283 (0.8881 to 0.9685)
    - 0.8933 (0.8147 to 0.9719)
    - 0.9610 (0.9109 to 1.0000)
    - 0.9079 (0.8576 to 0.9582)
table7:
  Images: [1698]
  Patients: [1080]
  Age: [59.59 (SD 14.58)]
  Female, in images: [455 patients]
  Right eyes: [858]
  Abnormal: [1501]
  AMD: [545]
  ERM: [152]
  DR: [581]
  RVO: [154]
  Glaucoma: [46]
  Other diseases only: [176]
  Several diagnoses: [147]
table8:
  Adapted, transductive, by the paper's rounds:
    - 0.9497 (0.9366 to 0.9628)
    - 0.9070 (0.8858 to 0.9282)
    - 0.8438 (0.7960 to 0.8917)
    - 0.9451 (0.8937 to 0.9965)
    - 0.8667 (0.8232 to 0.9102)
    - 0.9025 (0.8671 to 0.9379)
table_adaptation:
  Internal / Seen in adaptation (transductive): [0.952, 0.964]
  External / Seen in adaptation (transductive): ["-", 0.9025]
table_softmax:
  Softmax, top 1: ["-", "-", "-", "-", "-", 0.790]
  Softmax, top 2: ["-", "-", "-", "-", "-", 0.863]
table_flagged:
  Several diagnoses, at least one found: [0.963]
  Several diagnoses, each counted: [0.788]
  Several diagnoses, all found: [0.616]
  Other diseases flagged: [0.953]
  Ungradable images flagged: [0.869]
  Abnormal or ungradable images flagged: ["-", 0.9867]
