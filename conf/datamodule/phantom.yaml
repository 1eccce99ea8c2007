defaults: [_common, _self_]

kind: phantom
patients: 300
# Synthetic findings, assigned round-robin, so one that is listed twice is twice as common.
plant: [dr, amd, erm, glaucoma, rvo, tessellated, other, diffuse_1, diffuse_2, diffuse_3, diffuse_4,
        dr, amd, erm, glaucoma, rvo, cataract, patchy_1, patchy_2, patchy_3, patchy_4]
cameras: [a, b]
view: ordinary
side: 256
draw_seed: 0
save_to: null
