# Global histogram equalization.
defaults: [plain, _self_]

steps: [equalize, gain_offset]
