# @package _global_
defaults:
  - override /compile: eager
