# @package _global_
defaults:
  - override /compile: xla
compile:
  precision: mixed_on_gpu
distribute:
  device: gpu
profile:
  enabled: true
