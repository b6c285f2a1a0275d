"""The tuned NVIDIA backend. It runs Triton kernels, FlashInfer's prefill and CUDA graphs on PyTorch's tensors."""

import os
import sysconfig

# FlashInfer compiles with this environment's `ninja`, which is not on PATH unless the environment was activated.
os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])
