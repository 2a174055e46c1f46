defaults: [base, _self_]
_target_: keras.optimizers.Adam
learning_rate: 0.001
