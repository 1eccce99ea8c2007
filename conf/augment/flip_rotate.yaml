transforms:
  HorizontalFlip: {p: 0.5}
  VerticalFlip: {p: 0.5}
  Rotate: {limit: 180, p: 1.0}
