defaults:
  - /datamodule/rfmid@_here_
