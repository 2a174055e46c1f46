_target_: trainer.data.arrays.npz
path: ???
validation_fraction: 0.2  # used when the file has no test arrays
task: null  # classification or regression; follows from the labels if null
