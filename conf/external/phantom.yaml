defaults:
  - /datamodule/phantom@_here_
  - _self_

cameras: [b]
draw_seed: 1
