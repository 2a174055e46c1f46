"""One run, from start to record: its job, folder, resuming, signals and faults. Importing this loads no TensorFlow."""
