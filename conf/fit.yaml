# The root for trainer.fit, where a null leaves the choice to the call's own arguments.
defaults:
  - config
  - _self_

seed: null
train:
  batch_size: null
