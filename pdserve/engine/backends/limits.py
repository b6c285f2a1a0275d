"""What each backend cannot run. It imports no tensor library, so a node can refuse a model before the download."""

from pdserve.common.errors import UserError
from pdserve.common.settings import EngineSettings
from pdserve.engine.backends.mixer_kernels import MIXER_KERNELS, kernel_name
from pdserve.engine.cache.groups import check_groups
from pdserve.engine.layers.gated_delta import GatedDelta
from pdserve.engine.layers.grouped_attention import GroupedAttention
from pdserve.engine.layers.latent_attention import LatentAttention
from pdserve.engine.models.spec import ModelSpec

_CUDA_HEAD_DIMS = (64, 128, 256)
_CUDA_RECURRENT_HEAD_DIMS = (16, 32, 64, 128)


def check_mixers(backend: str, spec: ModelSpec) -> None:
    check_groups(spec.cache_groups())
    for mixer in {layer.mixer for layer in spec.running_layers}:
        if kernel_name(backend, mixer) not in MIXER_KERNELS:
            raise UserError(f"the {backend} backend has no kernel for this model's {mixer.kind} layers")


def check_cuda_limits(spec: ModelSpec, settings: EngineSettings) -> None:
    if settings.dtype == "float32":
        raise UserError("the cuda backend runs --dtype bfloat16 or float16, not float32")
    _check_float16(spec, settings)
    for mixer in {layer.mixer for layer in spec.running_layers}:
        if isinstance(mixer, GroupedAttention) and mixer.head_dim not in _CUDA_HEAD_DIMS:
            raise UserError(
                f"the cuda backend takes a head_dim among {_CUDA_HEAD_DIMS}, and this model's is {mixer.head_dim}"
            )
        if isinstance(mixer, GatedDelta) and mixer.head_dim not in _CUDA_RECURRENT_HEAD_DIMS:
            raise UserError(
                f"the cuda backend takes a linear_key_head_dim among {_CUDA_RECURRENT_HEAD_DIMS}, "
                f"and this model's is {mixer.head_dim}"
            )
        if isinstance(mixer, LatentAttention):
            _check_cuda_latent_sizes(mixer)


def _check_cuda_latent_sizes(mixer: LatentAttention) -> None:
    multiples_of_16 = tuple(range(16, 257, 16))
    sizes = {
        "kv_lora_rank": (mixer.latent_dim, (16, 32, 64, 128, 256, 512)),
        "qk_rope_head_dim": (mixer.rope_dim, (16, 32, 64)),
        "qk_nope_head_dim": (mixer.nope_dim, multiples_of_16),
        "v_head_dim": (mixer.value_dim, multiples_of_16),
    }
    for key, (size, supported) in sizes.items():
        if size not in supported:
            raise UserError(f"the cuda backend takes a {key} among {supported}, and this model's is {size}")


def check_paddle_limits(spec: ModelSpec, settings: EngineSettings, *, on_cpu: bool) -> None:
    if on_cpu and settings.dtype not in ("auto", "float32"):
        raise UserError(f"--dtype {settings.dtype} is not supported on a CPU, where Paddle computes in float32 only")
    if settings.fp8_kv and not on_cpu:
        raise UserError("--kv-cache-dtype fp8 needs --backend cuda, or --device cpu on the paddle backend")
    _check_float16(spec, settings)


def _check_float16(spec: ModelSpec, settings: EngineSettings) -> None:
    if settings.dtype == "float16" and spec.overflows_float16:
        raise UserError("this model's activations exceed the range of --dtype float16; use bfloat16")
