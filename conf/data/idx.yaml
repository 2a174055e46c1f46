_target_: trainer.data.arrays.idx
path: ???  # a folder with the files of MNIST or a set like it
validation_fraction: 0.2  # used when there are no test files
