# Brightness normalization, denoising, grayscale and CLAHE.
defaults: [plain, _self_]

steps: [balance_brightness, denoise, monochrome, clahe]
