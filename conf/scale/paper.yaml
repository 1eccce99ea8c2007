# @package _global_
# No limits: every setting keeps its composed value.
scale: paper
scales: {}
