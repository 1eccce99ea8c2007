defaults:
  - /datamodule/hrf@_here_
