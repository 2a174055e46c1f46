text: null  # the field or fields of a JSON line that hold its text, where that is not obvious
length: null  # most tokens per example; the preset's own, up to 256, if null
