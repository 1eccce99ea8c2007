defaults:
  - /datamodule/aptos@_here_
