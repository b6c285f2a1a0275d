"""Gets the files of a node's model. What could not be served is refused before the long download."""

import importlib.metadata
from collections.abc import Callable
from dataclasses import replace

from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles, find_model
from pdserve.common.runtime.machine import available_memory_bytes
from pdserve.common.settings import DEFAULT_MODEL, EngineSettings
from pdserve.engine.backends.capacity import wanted_model_len
from pdserve.engine.backends.choice import choose_backend
from pdserve.engine.backends.cuda.driver import check_driver
from pdserve.engine.backends.limits import check_cuda_limits, check_mixers, check_paddle_limits
from pdserve.engine.cache.transport_flag import allowed_protocols
from pdserve.engine.distributed.layout import shard_of
from pdserve.engine.models.config import read_config
from pdserve.engine.models.proposer_choice import choose_proposer, needs_mtp_folder
from pdserve.engine.models.spec import ModelSpec
from pdserve.engine.quantization.choice import choose_quantization
from pdserve.node.config import NodeConfig
from pdserve.node.download_checks import check_before_download

# The memory that one weight takes on a CPU.
_FLOAT_BYTES = 4
_MIN_QUANTIZED_BYTES = 0.5
# These distributions give Paddle a device: its own builds for one, and plug-ins for its CPU build.
_DEVICE_BUILDS = ("paddlepaddle-", "paddle-custom-")


def with_model_files(
    config: NodeConfig, nodes: int = 1, commit: str | None = None, check: Callable[[ModelFiles], object] | None = None
) -> NodeConfig:
    """Downloads what is missing. `nodes` is how many nodes are about to load the model on this machine.

    `commit` overrides --revision. `check` may refuse the small files before any weights are downloaded.
    """
    if config.files:
        return config
    settings = config.engine
    backend = choose_backend(settings)
    allowed_protocols(settings)  # This refuses an unknown protocol.
    name = config.model.model or DEFAULT_MODEL
    files = find_model(name, commit or config.model.revision, weights=False)
    spec = choose_proposer(read_config(files.read_json("config.json")), settings)
    _check_runnable(spec, settings, backend)
    quantization = choose_quantization(files, settings)
    if _runs_on_cpu(settings):
        _check_host_memory(spec, is_quantized=bool(quantization.scheme or quantization.format), nodes=nodes)

    if files.revision and settings.load_format != "dummy":
        with_mtp_folder = needs_mtp_folder(files, spec, settings)
        lacks_weights = not files.has_weights()
        if lacks_weights:
            check_before_download(files, spec)
            if check:
                check(files)
        files = find_model(name, files.revision, weights=True, predictor=with_mtp_folder, progress=lacks_weights)
    return replace(config, files=files)


def _check_runnable(spec: ModelSpec, settings: EngineSettings, backend: str) -> None:
    """Raises the errors that the engine would raise when it starts."""
    spec.sharded(shard_of(settings))
    wanted_model_len(spec, settings)
    if backend in ("cuda", "paddle"):
        check_mixers(backend, spec)
    if backend == "cuda":
        check_cuda_limits(spec, settings)
        check_driver()
    elif _runs_on_cpu(settings):
        check_paddle_limits(spec, settings, on_cpu=True)


def _check_host_memory(spec: ModelSpec, *, is_quantized: bool, nodes: int) -> None:
    """A GPU refuses what does not fit. A host swaps instead, and then kills some process, which need not be ours."""
    node_bytes = spec.num_weights * (_MIN_QUANTIZED_BYTES if is_quantized else _FLOAT_BYTES)
    if spec.encoder:
        node_bytes += spec.encoder.num_weights * _FLOAT_BYTES
    available_bytes = available_memory_bytes()
    if nodes * node_bytes <= available_bytes:
        return
    remedies = []
    if node_bytes < available_bytes:
        remedies.append("fewer nodes")
    if not is_quantized:
        remedies.append("--quantization wint4")
    remedies.append("a smaller model")
    in_each_node = f" in each of {nodes} nodes" if nodes > 1 else ""
    raise UserError(
        f"on a CPU this model's weights take at least {node_bytes / 1e9:,.1f} GB of memory{in_each_node}, "
        f"and {available_bytes / 1e9:,.1f} GB is free; try {' or '.join(remedies)}"
    )


def _runs_on_cpu(settings: EngineSettings) -> bool:
    if choose_backend(settings) != "paddle":
        return False
    if settings.device:
        return settings.device == "cpu"
    packages = importlib.metadata.distributions()
    names = (package.name.lower().replace("_", "-") for package in packages if package.name)
    return not any(name.startswith(_DEVICE_BUILDS) for name in names)
