"""Any GPU through wgpu, with kernels generated as WGSL."""
