_target_: trainer.data.text.text_file
path: ???
length: 64  # characters per example
encoding: utf-8
validation_fraction: 0.1
