accelerator: auto
devices: 1
num_nodes: 1
precision: auto
compile: auto
max_epochs: null
accumulate_grad_batches: 1
gradient_clip_val: null
