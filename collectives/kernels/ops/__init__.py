"""The built-in kernels, a file for each family."""
