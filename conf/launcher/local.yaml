kind: local
parallel: auto # one job per GPU
