defaults:
  - /datamodule/odir@_here_
