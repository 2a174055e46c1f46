# @package _global_
# Gentle enough for pretrained weights. LoRA's few weights start from nothing, so they need a higher rate.
optimizer:
  learning_rate: ${if_set:${model.lora_rank},5e-4,5e-5}
train:
  batch_size: 8
  epochs: ${if_set:${train.steps},null,3}
