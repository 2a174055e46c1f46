"""The kernels. Each file is one family, which is compiled and cached as a whole."""
