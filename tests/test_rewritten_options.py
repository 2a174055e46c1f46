"""A rewrite must implement or decline each option of its layer, so an option that Keras adds has to be looked at."""

import inspect
import itertools

import pytest
from keras import layers

from trainer.compilation import rewrites

CONSIDERED = {
    layers.BatchNormalization: (
        "axis momentum epsilon center scale beta_initializer gamma_initializer moving_mean_initializer "
        "moving_variance_initializer beta_regularizer gamma_regularizer beta_constraint gamma_constraint renorm "
        "renorm_clipping renorm_momentum synchronized "
    ),
    layers.LayerNormalization: (
        "axis epsilon center scale beta_initializer gamma_initializer beta_regularizer gamma_regularizer "
        "beta_constraint gamma_constraint "
    ),
    layers.Dense: (
        "units activation use_bias kernel_initializer bias_initializer kernel_regularizer bias_regularizer "
        "activity_regularizer kernel_constraint bias_constraint lora_rank lora_alpha quantization_config "
    ),
    layers.EinsumDense: (
        "equation output_shape activation bias_axes kernel_initializer bias_initializer kernel_regularizer "
        "bias_regularizer kernel_constraint bias_constraint lora_rank lora_alpha quantization_config "
    ),
    layers.MultiHeadAttention: (
        "num_heads key_dim value_dim dropout use_bias output_shape attention_axes sliding_window flash_attention "
        "kernel_initializer bias_initializer kernel_regularizer bias_regularizer activity_regularizer "
        "kernel_constraint bias_constraint use_gate seed "
    ),
    layers.LSTM: (
        "units activation recurrent_activation use_bias kernel_initializer recurrent_initializer bias_initializer "
        "unit_forget_bias kernel_regularizer recurrent_regularizer bias_regularizer activity_regularizer "
        "kernel_constraint recurrent_constraint bias_constraint dropout recurrent_dropout seed return_sequences "
        "return_state go_backwards stateful unroll use_cudnn "
    ),
    layers.GRU: (
        "units activation recurrent_activation use_bias kernel_initializer recurrent_initializer bias_initializer "
        "kernel_regularizer recurrent_regularizer bias_regularizer activity_regularizer kernel_constraint "
        "recurrent_constraint bias_constraint dropout recurrent_dropout seed return_sequences return_state "
        "go_backwards stateful unroll reset_after use_cudnn "
    ),
    layers.SimpleRNN: (
        "units activation use_bias kernel_initializer recurrent_initializer bias_initializer kernel_regularizer "
        "recurrent_regularizer bias_regularizer activity_regularizer kernel_constraint recurrent_constraint "
        "bias_constraint dropout recurrent_dropout return_sequences return_state go_backwards stateful unroll seed "
    ),
    layers.MaxPooling1D: ("pool_size strides padding data_format name "),
    layers.MaxPooling2D: ("pool_size strides padding data_format name "),
    layers.MaxPooling3D: ("pool_size strides padding data_format name "),
    layers.Dropout: ("rate noise_shape seed "),
    layers.RMSNormalization: "axis epsilon",
    layers.GroupQueryAttention: (
        "head_dim num_query_heads num_key_value_heads dropout use_bias sliding_window flash_attention "
        "kernel_initializer bias_initializer kernel_regularizer bias_regularizer activity_regularizer "
        "kernel_constraint bias_constraint use_gate seed "
    ),
    layers.GroupNormalization: (
        "groups axis epsilon center scale beta_initializer gamma_initializer beta_regularizer gamma_regularizer "
        "beta_constraint gamma_constraint "
    ),
    layers.GlobalMaxPooling1D: "data_format keepdims",
    layers.GlobalMaxPooling2D: "data_format keepdims",
    layers.GlobalAveragePooling2D: "data_format keepdims",
    layers.AveragePooling2D: "pool_size strides padding data_format name",
    layers.UpSampling2D: "size data_format interpolation",
    layers.ZeroPadding2D: "padding data_format",
    layers.Activation: "activation",
    layers.LeakyReLU: "negative_slope",
    layers.ReLU: "max_value negative_slope threshold",
}
for kinds, own, weights in [
    ((layers.Conv1D, layers.Conv2D), "filters groups", "kernel"),
    ((layers.DepthwiseConv1D, layers.DepthwiseConv2D), "depth_multiplier", "depthwise"),
    ((layers.SeparableConv1D, layers.SeparableConv2D), "filters depth_multiplier", "depthwise pointwise"),
    ((layers.Conv1DTranspose, layers.Conv2DTranspose), "filters output_padding", "kernel"),
]:
    shared = "kernel_size strides padding data_format dilation_rate activation use_bias activity_regularizer"
    uses = itertools.product([*weights.split(), "bias"], ["initializer", "regularizer", "constraint"])
    CONSIDERED |= dict.fromkeys(kinds, " ".join([own, shared, *map("_".join, uses)]))


@pytest.mark.parametrize(
    "kind", [kind for rewrite in rewrites.ALL for kind in rewrite.kinds], ids=lambda kind: kind.__name__
)
def test_the_layer_has_no_option_that_its_rewrite_has_not_considered(kind):
    options = set(inspect.signature(kind.__init__).parameters) - {"self", "kwargs"}
    assert options == set(CONSIDERED[kind].split())
