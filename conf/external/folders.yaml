defaults:
  - /datamodule/folders@_here_
