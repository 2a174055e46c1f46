defaults: [base, _self_]
_target_: keras.optimizers.Lion
learning_rate: 0.0001
