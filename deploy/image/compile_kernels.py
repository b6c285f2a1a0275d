"""Compiles the attention kernels of the cuda backend into the installed FlashInfer. It needs nvcc, and no GPU."""

import argparse
import itertools
import os
import shutil


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architectures", nargs="+", required=True, help="compute capabilities, such as 8.0 9.0a")
    parser.add_argument("--head-sizes", nargs="+", required=True, type=int, choices=(64, 128, 256))
    parser.add_argument("--dtypes", nargs="+", required=True, choices=("bfloat16", "float16"))
    arguments = parser.parse_args()

    # FlashInfer reads this as it is imported, in place of asking a GPU.
    os.environ["FLASHINFER_CUDA_ARCH_LIST"] = " ".join(arguments.architectures)
    import torch
    from flashinfer.jit.attention.modules import gen_batch_prefill_module

    # Decoding on tensor cores runs fa2's prefill module, so it has none of its own. Hopper prefills with fa3.
    has_hopper = any(architecture.startswith("9.") for architecture in arguments.architectures)
    backends = ["fa2", "fa3"] if has_hopper else ["fa2"]
    for backend, size, name in itertools.product(backends, arguments.head_sizes, arguments.dtypes):
        print(f"compiling {backend} for {name} and head size {size}", flush=True)
        dtype = getattr(torch, name)
        # The last four: no position encoding, sliding window, logit cap or 16-bit reduction.
        module = gen_batch_prefill_module(backend, dtype, dtype, dtype, torch.int32, size, size, 0, False, False, False)
        module.build()
        module.aot_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(module.jit_library_path, module.aot_path)


if __name__ == "__main__":
    main()
