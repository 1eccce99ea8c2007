defaults:
  - /datamodule/messidor2@_here_
