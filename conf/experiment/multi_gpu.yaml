# @package _global_
defaults:
  - xla_gpu
  - override /distribute: mirrored
