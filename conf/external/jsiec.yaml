defaults:
  - /datamodule/jsiec@_here_
