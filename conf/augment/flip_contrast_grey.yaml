transforms:
  HorizontalFlip: {p: 0.5}
  VerticalFlip: {p: 0.5}
  RandomBrightnessContrast: {brightness_limit: 0.0, contrast_limit: [0.0, 0.3], p: 0.5}
  ToGray: {p: 0.1}
