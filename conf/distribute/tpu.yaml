strategy: tpu
