run_eagerly: false
jit_compile: true
