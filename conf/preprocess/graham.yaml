# Subtract the local mean, which normalizes illumination and color.
defaults: [plain, _self_]

steps: [graham]
