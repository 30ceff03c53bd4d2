"""The CPU back end: a step is one plan of compiled kernels."""
