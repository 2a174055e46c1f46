_target_: ???  # a function or class that returns a Keras model
