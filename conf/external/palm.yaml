defaults:
  - /datamodule/palm@_here_
