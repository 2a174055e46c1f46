_target_: null  # any Keras schedule class may stand here
