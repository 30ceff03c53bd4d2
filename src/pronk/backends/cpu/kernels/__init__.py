"""The kernels. Each sums every output in one fixed order, whatever the batch, the tile or the thread."""
