_target_: trainer.models.builtin.transformer
width: 128
depth: 4
heads: 4
dropout: 0.0
