_target_: trainer.models.builtin.convnet
filters: [32, 64]
hidden: 0  # units of a dense layer before the output; 0 for none
dropout: 0.5
