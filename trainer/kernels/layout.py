"""The table of integers that describes an op to the compiled half of the bridge: a header, then each tensor."""

MEASURE, RUN, COPY, MESSAGE, INPUTS, OUTPUTS, SETTINGS, GIVEN_SIZES, HEADER = range(9)
DTYPE, ITEM_BYTES, OPTIONAL, RANK, AXES = range(5)  # each axis is the place of its size among the signature's
TENSOR = AXES + 6
FLOAT32, RESOURCE = 1, 20  # two of TensorFlow's numbers for types
