transforms:
  HorizontalFlip: {p: 0.5}
  Affine: {rotate: [-20, 20], scale: [0.95, 1.1], keep_ratio: true, p: 1.0}
  MultiplicativeNoise: {multiplier: [0.95, 1.05], per_channel: true, p: 1.0}
  RandomBrightnessContrast: {brightness_limit: 0.0, contrast_limit: 0.15, p: 1.0}
