# @package _global_
defaults:
  - override /model: convnet
  - override /data: fashion_mnist
  - override /schedule: cosine
model:
  hidden: 128
  dropout: 0.25
optimizer:
  learning_rate: 0.003
train:
  epochs: 8
  batch_size: 128
