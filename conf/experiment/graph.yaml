# @package _global_
defaults:
  - override /compile: graph
