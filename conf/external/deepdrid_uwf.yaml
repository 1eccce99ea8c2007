defaults:
  - /datamodule/deepdrid_uwf@_here_
