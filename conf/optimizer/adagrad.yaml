defaults: [base, _self_]
_target_: keras.optimizers.Adagrad
learning_rate: 0.01
