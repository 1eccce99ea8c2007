# Contrast-limited adaptive histogram equalization.
defaults: [plain, _self_]

steps: [clahe]
