defaults: [base, _self_]
_target_: keras.optimizers.AdamW
learning_rate: 0.001
weight_decay: 0.004
