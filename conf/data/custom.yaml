_target_: ???  # a function that returns arrays or tf.data
