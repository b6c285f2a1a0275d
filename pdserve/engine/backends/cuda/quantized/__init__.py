"""GEMM and GEMV with quantized weights. The same kernels serve every scheme; only the decoding of codes differs."""
