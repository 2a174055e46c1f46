model:
  _target_: trainer.models.builtin.mlp
  widths:
  - 4
  dropout: 0.0
data:
  _target_: trainer.data.tables.table
  path: table.csv
  target: y
  ignore: []
  categorical: []
  task: null
  decimal: null
  encoding: utf-8
  validation_fraction: 0.2
optimizer:
  weight_decay: null
  clipnorm: null
  clipvalue: null
  global_clipnorm: null
  use_ema: null
  ema_momentum: null
  gradient_accumulation_steps: null
  _target_: keras.optimizers.Adam
  learning_rate: 0.1
schedule:
  _target_: null
loss: null
metrics: null
callbacks: null
imports: []
compile:
  measure: false
  run_eagerly: false
  jit_compile: false
  xla_reach: null
  steps_per_execution: null
  rewrites: null
  kernels: null
  precision: null
  keep_float32: []
  memory_limit_mb: null
  chunked_loss: null
  blockwise_attention: null
  recompute: null
  micro_batches: null
  tf32: null
  grappler:
    constant_folding: null
    remapping: null
    pruning: null
    common_subexpressions: null
    arithmetic_optimization: null
    dependency_optimization: null
    layout_optimizer: null
    loop_optimization: null
    function_optimization: null
    shape_optimization: null
    debug_stripper: null
    scoped_allocator_optimization: null
    pin_to_host_optimization: null
    implementation_selector: null
  loop_limit: 256
  threads: null
  xla_flags: null
  cache_dir: null
distribute:
  strategy: single
  device: auto
  devices: null
  virtual_devices: null
  all_reduce: auto
  local_workers: null
  timeout_seconds: 120.0
  port: 8888
  tpu: local
train:
  epochs: 4
  steps: null
  batch_size: 64
  accumulation_steps: null
  shuffle: null
  initial_weights: null
  freeze: []
  monitor: val_loss
  patience: null
  keep_best: false
checkpoint:
  enabled: true
  every_steps: null
  every_seconds: 300.0
  keep: 1
profile:
  enabled: false
  after_steps: 10
  steps: 10
seed: 0
deterministic: false
run_dir: r4
