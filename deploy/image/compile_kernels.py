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

    # Hopper prefills with fa3, except straight from a pool of FP8 KV, which every GPU reads with fa2.
    variants = [("fa2", None), ("fa2", torch.float8_e4m3fn)]
    if any(architecture.startswith("9.") for architecture in arguments.architectures):
        variants.append(("fa3", None))
    for (backend, fp8), size, name in itertools.product(variants, arguments.head_sizes, arguments.dtypes):
        print(f"compiling {backend} for {name}{', FP8 KV' if fp8 else ''} and head size {size}", flush=True)
        dtype = getattr(torch, name)
        kv = fp8 or dtype
        # The last four: no position encoding, sliding window, logit cap or 16-bit reduction.
        module = gen_batch_prefill_module(backend, dtype, kv, dtype, torch.int32, size, size, 0, False, False, False)
        module.build()
        module.aot_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(module.jit_library_path, module.aot_path)


if __name__ == "__main__":
    main()
