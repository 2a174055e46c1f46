# @package _global_
defaults:
  - override /model: custom
  - override /data: custom
  - override /optimizer: adamw

model:
  _target_: spirals.model
  waves: 32
data:
  _target_: spirals.points
  count: 4000
  arms: 3
optimizer:
  learning_rate: 0.003
train:
  epochs: 30
  patience: 4
  keep_best: true
callbacks:
  - _target_: keras.callbacks.ReduceLROnPlateau
    patience: 2
