"""The tuned NVIDIA backend: Triton kernels, FlashInfer for prefill and CUDA graphs, on PyTorch's tensors."""

import os
import sysconfig

# FlashInfer compiles with the `ninja` of this environment, which is not on PATH unless it was activated.
os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])
