"""Products with quantized matrices. A few kernels serve every scheme, and differ only in how they decode a word."""
