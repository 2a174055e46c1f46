# What every Keras optimizer takes. A null leaves the optimizer its own default.
weight_decay: null
clipnorm: null
clipvalue: null
global_clipnorm: null
use_ema: null
ema_momentum: null
gradient_accumulation_steps: null
