_target_: trainer.models.builtin.mlp
widths: [256, 128]
dropout: 0.0
