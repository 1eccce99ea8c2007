defaults:
  - _self_
  - scale: laptop
  - external: table # a second cohort, if it is given a path

study: null # a name, or a directory with a study.yaml
out: null # default: runs/<overrides>
table: [] # empty: every table and figure
seeds: 1 # a count or a list; claims need at least three
random_start: [] # backbones that start from random weights
name: null # the cohort's name in the tables
external_name: null
photographs: ordinary # or ultra_wide
