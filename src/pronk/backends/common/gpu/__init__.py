"""All of a GPU back end but its kernels and its driver: fusion, buffers, the step table and the Runner."""
