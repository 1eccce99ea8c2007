defaults:
  - /datamodule/table@_here_
