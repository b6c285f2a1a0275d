"""The tuned NVIDIA backend: FlashInfer attention, Triton kernels and CUDA graphs, on PyTorch's tensors."""
