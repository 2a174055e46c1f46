run_eagerly: true
