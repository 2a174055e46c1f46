# @package _global_
defaults:
  - override /compile: xla
distribute:
  device: cpu
