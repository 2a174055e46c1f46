"""Plain Keras models, and compiling them from the config."""
