# As published, on the paper's own data, with abnormal as positive. Percentages are written as fractions.
table1:
  Augmented, frozen trunk: [0.4249, 0, 1, 0.75]
  Fine-tuned, not augmented: [0.8681, 0.8476, 0.8991, 0.905]
  Inception-v3 from scratch: [0.8645, 0.9281, 0.7833, 0.912]
  Inception-v3 fine-tuned: [0.9179, 0.9359, 0.8952, 0.938]
  Inception-ResNet-v2 fine-tuned: [0.9707, 0.9682, 0.9741, 0.997]
table3:
  Internal: ["-", 3, 5]
  External: [154, 11, 24, 82, 0.133, 0.1183]
table_external:
  Internal: [0.9707, 0.9682, 0.9741, 0.997]
  External: [0.8718, 0.8667, 0.8817, 0.926]
