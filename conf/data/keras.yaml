_target_: trainer.data.arrays.keras_dataset
name: ???  # a module of keras.datasets, such as mnist
