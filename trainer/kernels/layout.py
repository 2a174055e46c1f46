"""The table of integers that describes an op to the compiled half of the bridge: a header, then each tensor."""

MEASURE, RUN, MESSAGE, INPUTS, OUTPUTS, SETTINGS, HEADER = range(7)
DTYPE, ITEM_BYTES, OPTIONAL, RANK, AXES = range(5)  # each axis is the place of its size among the signature's
TENSOR = AXES + 6
