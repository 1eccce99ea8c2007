# The field of view, padded to a square, with no enhancement.
size: 320
crop: true
pad: true
resample: area
steps: []
