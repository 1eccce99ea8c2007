# The whole frame, with histogram equalization and a contrast gain.
defaults: [raw, _self_]

steps: [equalize, {name: gain_offset, gain: 1.2, offset: -25}]
