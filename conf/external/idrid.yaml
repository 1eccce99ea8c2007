defaults:
  - /datamodule/idrid@_here_
