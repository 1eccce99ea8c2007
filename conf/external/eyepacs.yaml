defaults:
  - /datamodule/eyepacs@_here_
