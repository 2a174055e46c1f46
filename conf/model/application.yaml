_target_: trainer.models.pretrained.application
name: ???  # a function of keras.applications, such as ResNet50
weights: null  # imagenet downloads them
