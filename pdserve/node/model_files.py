"""Gets the files of a node's model. What could not be served is refused before the long download."""

import importlib.metadata
from collections.abc import Callable
from dataclasses import replace

from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles, find_model
from pdserve.common.runtime.machine import available_memory_bytes
from pdserve.common.settings import DEFAULT_MODEL, EngineSettings
from pdserve.engine.backends.capacity import wanted_model_len
from pdserve.engine.backends.choice import check_cuda_settings, check_paddle_settings, choose_backend
from pdserve.engine.backends.cuda.driver import check_driver
from pdserve.engine.cache.protocols import allowed_protocols
from pdserve.engine.distributed.layout import shard_of
from pdserve.engine.models.config import ModelSpec, read_config
from pdserve.engine.models.predictor_choice import choose_predictor, needs_predictor_folder
from pdserve.engine.quantization.choice import choose_quantization
from pdserve.node.config import NodeConfig
from pdserve.node.download_checks import check_before_download

# for one weight on a CPU
_FLOAT_BYTES = 4
_LEAST_QUANTIZED_BYTES = 0.5
# The distributions that give Paddle a device: its own builds, and plug-ins for the CPU build.
_DEVICE_BUILDS = ("paddlepaddle-", "paddle-custom-")


def with_model_files(
    config: NodeConfig, nodes: int = 1, commit: str | None = None, check: Callable[[ModelFiles], object] | None = None
) -> NodeConfig:
    """Downloads what is missing. `nodes` are about to load it on this machine.

    `commit` overrides --revision. `check` may refuse the small files before any weights are downloaded.
    """
    if config.files:
        return config
    settings = config.engine
    backend = choose_backend(settings)
    allowed_protocols(settings)
    name = config.model.model or DEFAULT_MODEL
    files = find_model(name, commit or config.model.revision, weights=False)
    model = choose_predictor(read_config(files.read_json("config.json")), settings)
    model.sharded(shard_of(settings))
    wanted_model_len(model, settings)
    if backend == "cuda":
        check_cuda_settings(settings, model.head_dim)
        check_driver()
    elif _runs_on_cpu(settings):
        check_paddle_settings(settings, on_cpu=True)
    quantization = choose_quantization(files, settings)
    _require_memory(model, bool(quantization.scheme or quantization.format), settings, nodes)
    if files.revision and settings.load_format != "dummy":
        predictor = needs_predictor_folder(files, model, settings)
        if missing := not files.has_weights():
            check_before_download(files, model)
            if check:
                check(files)
        files = find_model(name, files.revision, weights=True, predictor=predictor, progress=missing)
    return replace(config, files=files)


def count_weights(model: ModelSpec) -> int:
    """Those of the matrices, which are nearly all."""
    attention = 2 * (model.total_heads + model.total_kv_heads) * model.head_dim
    widths = [model.intermediate_size] * model.num_layers
    if mixture := model.mixture:
        for layer in mixture.layers:
            widths[layer] = (mixture.num_experts + mixture.num_shared) * mixture.width
    rows = model.num_layers * attention + 3 * sum(widths) + (1 if model.tied_head else 2) * model.vocab_size
    return rows * model.hidden_size


def _require_memory(model: ModelSpec, quantized: bool, settings: EngineSettings, nodes: int) -> None:
    """A GPU refuses what does not fit. A host swaps, and then its kernel kills some process, which need not be ours."""
    each = count_weights(model) * (_LEAST_QUANTIZED_BYTES if quantized else _FLOAT_BYTES)
    available = available_memory_bytes()
    if nodes * each > available and _runs_on_cpu(settings):
        remedies = ["fewer nodes"] * (each < available) + ["--quantization wint4"] * (not quantized)
        raise UserError(
            f"on a CPU this model's weights take at least {each / 1e9:,.1f} GB of memory"
            f"{f' in each of {nodes} nodes' if nodes > 1 else ''}, and {available / 1e9:,.1f} GB is free; "
            f"try {' or '.join([*remedies, 'a smaller model'])}"
        )


def _runs_on_cpu(settings: EngineSettings) -> bool:
    if choose_backend(settings) != "paddle":
        return False
    if settings.device:
        return settings.device == "cpu"
    names = (found.name.lower().replace("_", "-") for found in importlib.metadata.distributions() if found.name)
    return not any(name.startswith(_DEVICE_BUILDS) for name in names)
