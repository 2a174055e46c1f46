class Profiler:
    pass
