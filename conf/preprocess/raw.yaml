# The whole frame, resized to a square.
defaults: [plain, _self_]

crop: false
pad: false
resample: bilinear
