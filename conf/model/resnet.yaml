_target_: trainer.models.builtin.resnet
filters: [16, 32, 64]
blocks: 3  # per stage; 3 makes ResNet-20
