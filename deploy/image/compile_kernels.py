"""Compiles the attention kernels of the cuda backend into the installed FlashInfer. It needs nvcc, and no GPU."""

import argparse
import itertools
import os
import shutil

# Latent attention has keys of this size beside smaller values, and uses FlashInfer only on Hopper.
_LATENT_KEY_SIZE = 192
_LATENT_VALUE_SIZE = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architectures", nargs="+", required=True, help="compute capabilities, such as 8.0 9.0a")
    parser.add_argument("--head-sizes", nargs="+", required=True, type=int, choices=(64, 128, 192, 256))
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
    combinations = itertools.product(variants, arguments.head_sizes, arguments.dtypes)
    for (backend, fp8_dtype), head_size, dtype_name in combinations:
        is_latent = head_size == _LATENT_KEY_SIZE
        if is_latent and backend != "fa3":
            continue
        kv_note = ", FP8 KV" if fp8_dtype else ""
        print(f"compiling {backend} for {dtype_name}{kv_note} and head size {head_size}", flush=True)
        dtype = getattr(torch, dtype_name)
        module = gen_batch_prefill_module(
            backend,
            dtype,  # of the queries
            fp8_dtype or dtype,  # of the KV
            dtype,  # of the output
            torch.int32,  # of the indices
            head_size,  # of the queries and keys
            _LATENT_VALUE_SIZE if is_latent else head_size,  # of the values
            0,  # no position encoding
            False,  # no sliding window
            False,  # no cap on the logits
            False,  # no 16-bit reduction
        )
        module.build()
        module.aot_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(module.jit_library_path, module.aot_path)


if __name__ == "__main__":
    main()
