"""What every kernel is built from. Only the process that compiles imports this, and with it Numba."""
