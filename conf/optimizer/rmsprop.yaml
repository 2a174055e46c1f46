defaults: [base, _self_]
_target_: keras.optimizers.RMSprop
learning_rate: 0.001
