_target_: trainer.data.images.image_folder
path: ???  # a folder per class
size: [64, 64]
channels: 3
augment: false  # random flips and shifts
validation_fraction: 0.2
