defaults:
  - /datamodule/deepdrid@_here_
