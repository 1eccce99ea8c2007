# @package _global_
defaults: [default_retfound_green, _gentle_student]
