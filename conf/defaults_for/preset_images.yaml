size: null  # the preset's own if null
