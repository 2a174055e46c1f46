text: null  # the column or columns that hold the text, where that is not obvious
length: null  # most tokens per example; the preset's own, up to 256, if null
