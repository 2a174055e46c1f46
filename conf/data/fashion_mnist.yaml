defaults: [keras, _self_]
name: fashion_mnist
