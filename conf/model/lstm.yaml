_target_: trainer.models.builtin.lstm
units: 128
embedding: 64
