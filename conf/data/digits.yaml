_target_: trainer.data.arrays.digits
validation_fraction: 0.2
