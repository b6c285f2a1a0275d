"""Every setting, declared once. Flags, environment variables and docs/reference/settings.md are made from these."""

import math
import re
from dataclasses import Field, dataclass, field, fields
from enum import StrEnum
from typing import Any, TypeVar

from pdserve.common.errors import UserError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_REQUEST_MEMORY_MIB = 512
MAX_SERVED_NAMES = 256

T = TypeVar("T")


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    MIXED = "mixed"


def setting(
    default: T,
    help: str,
    *,
    minimum: float | None = None,
    maximum: float = math.inf,
    choices: tuple[str, ...] = (),
    entry_point_group: str = "",
    internal: bool = False,
    guard: bool = False,
) -> T:
    """Declares a field of a `Settings` class. `maximum` is checked only together with a `minimum`.

    The names that installed packages add to `entry_point_group` count as `choices` too.

    An `internal` setting is left out of the help and the docs, and may change in any release.

    A `guard` is a secret, or a file that keeps others out. A blank one is an error and never counts as unset, because
    it usually comes from a template or a variable that was not filled in.
    """
    metadata = {
        "help": help,
        "minimum": minimum,
        "maximum": maximum,
        "choices": choices,
        "entry_point_group": entry_point_group,
        "internal": internal,
        "guard": guard,
    }
    return field(default=default, metadata=metadata)


def flag(name: str) -> str:
    """Returns the command-line flag of the setting with this name."""
    return "--" + name.replace("_", "-")


def is_blank(value: object) -> bool:
    """Whether a flag, a variable or a YAML value holds nothing but whitespace."""
    if isinstance(value, list):
        return not value or any(not isinstance(item, list) and is_blank(item) for item in value)
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == {}


def _is_entry_point(group: str, name: str) -> bool:
    from importlib.metadata import entry_points  # It is slow to import, and built-in names do not need it.

    return bool(group) and name in entry_points(group=group).names


def _check_value(declared: Field[Any], value: Any) -> None:
    name = flag(declared.name)
    if value == "" or (declared.metadata["guard"] and is_blank(value)):
        raise UserError(f"{name} must not be empty")
    minimum = declared.metadata["minimum"]
    maximum = declared.metadata["maximum"]
    if minimum is not None and not (minimum <= value <= maximum and math.isfinite(value)):
        allowed = f"at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise UserError(f"{name} must be {allowed}, not {value}")
    choices = declared.metadata["choices"]
    if choices and value not in choices and not _is_entry_point(declared.metadata["entry_point_group"], value):
        raise UserError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


@dataclass(frozen=True)
class Settings:
    def __post_init__(self) -> None:
        for declared in fields(self):
            value = getattr(self, declared.name)
            if value is not None:
                _check_value(declared, value)

    def _require_together(self, *names: str) -> None:
        given: list[Any] = [getattr(self, name) for name in names]
        if any(given) and not all(given):
            raise UserError(f"{', '.join(map(flag, names))} go together: give all or none")


@dataclass(frozen=True)
class ModelSettings(Settings):
    model: str | None = setting(
        None, f"A Hugging Face name or a folder. Default: {DEFAULT_MODEL}; a router follows its nodes'."
    )
    revision: str | None = setting(None, "The branch, tag or commit on the hub.")
    served_model_name: str | None = setting(
        None,
        "The model's name in the API, or several with spaces between them; answers and metrics have the first. "
        "Default: the value of --model.",
    )
    served_model_aliases: list[str] | None = setting(None, "The further names.", internal=True)  # noqa: RUF009
    chat_template: str | None = setting(None, "A Jinja chat template, or its file. Default: the model's.")
    tool_call_parser: str = setting("auto", "The format of tool calls. auto goes by the chat template.")
    reasoning_parser: str = setting("auto", "The format of reasoning. auto goes by the chat template.")
    generation_config: str = setting(
        "auto",
        "auto takes sampling defaults from the model's generation_config.json; none and vllm do not.",
        choices=("auto", "none", "vllm"),
    )
    limit_mm_per_prompt: str | None = setting(
        None, 'The most images and videos in a prompt, as JSON. Default: {"image": 100, "video": 4}.'
    )
    mm_processor_kwargs: str | None = setting(
        None, 'How images and videos are sized, as JSON, such as {"max_pixels": 1003520}. Default: as the model says.'
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        aliases = self.served_model_aliases or []
        if "" in aliases:
            raise UserError("--served-model-name must not be empty")
        if len(aliases) >= MAX_SERVED_NAMES:
            raise UserError(f"--served-model-name takes at most {MAX_SERVED_NAMES} names")


@dataclass(frozen=True)
class EngineSettings(Settings):
    backend: str = setting(
        "auto",
        "auto is cuda where there is an NVIDIA GPU and the cuda extra, else paddle. sim runs no model.",
        choices=("auto", "paddle", "cuda", "sim"),
        entry_point_group="pdserve.backends",
    )
    sim_profile: str = setting("h100-qwen3-8b", "The sim backend's step times: a built-in profile, or a file.")
    device: str | None = setting(
        None,
        "A GPU's index (one for each rank, with commas), or a Paddle device such as cpu or xpu:0. Default: the first.",
    )
    dtype: str = setting(
        "auto",
        "For weights and KV. auto is float32 on a CPU, else the checkpoint's 16-bit type.",
        choices=("auto", "float32", "bfloat16", "float16"),
    )
    quantization: str | None = setting(
        None,
        "Quantize weights as they load: wint8, wint4, fp8, block_wise_fp8, w8a8 or nvfp4. "
        "A quantized checkpoint needs no flag.",
    )
    kv_cache_dtype: str = setting(
        "auto",
        "auto is --dtype. The other two keep KV in one byte a value, as E4M3.",
        choices=("auto", "fp8", "fp8_e4m3"),
    )
    load_format: str = setting("auto", "dummy makes random weights, for benchmarks.", choices=("auto", "dummy"))
    seed: int = setting(0, "The seed of dummy weights.", minimum=0, maximum=2**31 - 1)
    max_model_len: int | None = setting(
        None, "The most tokens in a sequence. Default: the model's limit, or what the KV pool holds.", minimum=2
    )
    max_num_seqs: int = setting(256, "The most sequences that a node decodes at once.", minimum=1, maximum=4096)
    max_num_batched_tokens: int | None = setting(
        None, "The most tokens in a step. Default: 8192 on cuda, 512 on paddle.", minimum=1
    )
    block_size: int = setting(16, "Tokens in a KV block.", minimum=1, maximum=1024)
    gpu_memory_utilization: float = setting(
        0.9,
        "The share of a GPU's memory to use. Nodes of one `pdctl up` on one GPU divide it.",
        minimum=0.01,
        maximum=1,
    )
    num_gpu_blocks_override: int | None = setting(
        None, "Blocks in the KV pool, on any device. Default: what the memory profile leaves room for.", minimum=2
    )
    enable_prefix_caching: bool = setting(True, "Keep finished sequences' KV for prompts that start the same way.")
    swap_space: float = setting(
        0.0, "GiB of host memory, per node, for prefix blocks evicted from the pool.", minimum=0
    )
    max_encoder_cache: int = setting(
        0,
        "Tokens of images whose embeddings a node keeps. It always keeps enough for the largest image.",
        minimum=-1,  # FastDeploy's default, which also leaves the size to the engine.
        maximum=1 << 24,
    )
    tensor_parallel_size: int = setting(1, "GPUs, or CPU processes, that share a node's model.", minimum=1, maximum=64)
    enable_expert_parallel: bool = setting(False, "Give each rank whole experts, not a slice of every expert.")
    enforce_eager: bool = setting(False, "Do not use CUDA graphs.")
    speculative_config: str | None = setting(
        None, 'Speculative decoding, as JSON, such as {"method": "ngram", "num_speculative_tokens": 4}. Default: off.'
    )
    cache_transfer_protocol: str | None = setting(
        None, "The transports that KV may take, from ipc, rdma, ucx and tcp, with commas. Default: ipc,rdma,tcp."
    )
    nodes_on_device: int = setting(1, "How many nodes divide this device.", minimum=1, internal=True)
    poison_freed_blocks: bool = setting(False, "Fill freed blocks with NaN, to expose their misuse.", internal=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.backend == "sim":
            # The sim backend has no use for weights, so none are downloaded.
            object.__setattr__(self, "load_format", "dummy")
            if self.swap_space:
                raise UserError("--swap-space is not supported on the sim backend, whose blocks hold no KV")
            if self.fp8_kv:
                raise UserError("--kv-cache-dtype is not supported on the sim backend: --sim-profile sizes its pool")

    @property
    def fp8_kv(self) -> bool:
        return self.kv_cache_dtype != "auto"


@dataclass(frozen=True)
class NodeSettings(Settings):
    node_host: str = setting("127.0.0.1", "The address on which a node listens for routers and other nodes.")
    node_port: int = setting(0, "A node's gRPC port; 0 takes a free one.", minimum=0, maximum=65535)
    advertise_host: str | None = setting(
        None, "The address at which others reach a node. Default: --node-host, or the host's own for 0.0.0.0."
    )
    advertise_interface: str | None = setting(None, "Advertise the address of this network interface instead.")
    rdma_devices: str | None = setting(None, "The RDMA device for each GPU in turn, such as mlx5_0,mlx5_1.")
    http_port: int | None = setting(
        None, "Serve the nodes' /live, /health and /metrics on this port. Default: off.", minimum=1, maximum=65535
    )


@dataclass(frozen=True)
class RouterSettings(Settings):
    host: str = setting("127.0.0.1", "The address on which the router listens for HTTP; :: is all of IPv6 and IPv4.")
    port: int = setting(8000, "The router's port; 0 takes a free one.", minimum=0, maximum=65535)
    root_path: str | None = setting(None, "Serve every route under this prefix too, such as /llm.")
    # The default is above the idle timeouts of common clients and load balancers, which go up to 600 s. They then
    # close first, and never send a request on a connection that the router is closing.
    http_timeout_keep_alive: int = setting(
        620, "Seconds for which an idle HTTP connection stays open.", minimum=1, maximum=86400
    )
    api_key: str | None = setting(None, "The bearer token that /v1 requires. Default: none is required.", guard=True)
    api_keys_file: str | None = setting(
        None, "A YAML file of keys, each with its request and token limits.", guard=True
    )
    allowed_origins: str | None = setting(
        None, "Origins whose web pages may call the model, with commas or as a JSON list; * is any. Default: none."
    )
    allowed_media_domains: str | None = setting(
        None,
        "The only hosts whose images and videos are fetched, with commas. One that is named in full may be private; "
        "* is any public host, and none is no host. Default: *.",
        guard=True,
    )
    allowed_local_media_path: str | None = setting(None, "A folder whose files requests may name as file:// URLs.")
    redis: str | None = setting(
        None, "A Redis URL, through which routers share key limits and stored responses.", guard=True
    )
    workers: int = setting(1, "Processes that serve the router's port.", minimum=1, maximum=64)
    admin_token: str | None = setting(
        None, "The bearer token of the admin API. Default: a random one, which the same user's pdctl finds.", guard=True
    )
    ssl_certfile: str | None = setting(None, "Serve HTTPS with this PEM certificate.", guard=True)
    ssl_keyfile: str | None = setting(None, "The key of --ssl-certfile.", guard=True)
    remote_prefill_min_tokens: int = setting(
        16, "How many uncached tokens make a prompt worth a prefill node; 0 sends every prompt there.", minimum=0
    )
    max_waiting: int = setting(1024, "Requests that may wait for a first token, per node; then comes 429.", minimum=1)
    request_memory_mib: int = setting(
        DEFAULT_REQUEST_MEMORY_MIB, "Memory for the requests in flight, in each worker; then comes 429.", minimum=1
    )
    node_wait_s: float = setting(30.0, "How long a request waits when there is no node; then comes 503.", minimum=0)
    slo_ttft_ms: float | None = setting(None, "The target for the first token. It turns the planner on.", minimum=1)
    slo_itl_ms: float | None = setting(None, "The target for the inter-token latency.", minimum=1)
    min_prefill: int = setting(0, "The fewest prefill nodes that the planner leaves.", minimum=0)
    min_decode: int = setting(0, "The fewest decode nodes that the planner leaves.", minimum=0)
    min_mixed: int = setting(0, "The fewest mixed nodes that the planner leaves.", minimum=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_together("ssl_certfile", "ssl_keyfile")
        self._require_together("slo_ttft_ms", "slo_itl_ms")


@dataclass(frozen=True)
class ClusterSettings(Settings):
    etcd: str | None = setting(None, "etcd's endpoints, with commas. `up` and `serve` need none.")
    etcd_user: str | None = setting(None, "The user to log in to etcd as.", guard=True)
    etcd_password: str | None = setting(None, "The password of --etcd-user.", guard=True)
    etcd_ca_file: str | None = setting(None, "Use TLS to etcd, and trust this PEM authority.", guard=True)
    etcd_cert_file: str | None = setting(None, "The PEM client certificate for etcd.", guard=True)
    etcd_key_file: str | None = setting(None, "The key of --etcd-cert-file.", guard=True)
    cluster_name: str = setting("default", "Keeps apart the clusters that share an etcd.")
    cluster_token: str | None = setting(
        None,
        "The secret that routers and nodes prove to each other. Default: a random one, shared through etcd if that "
        "is on loopback, or has TLS and a login or client certificate.",
        guard=True,
    )
    grpc_ca_file: str | None = setting(None, "Use mutual TLS for gRPC, and trust this PEM authority.", guard=True)
    grpc_cert_file: str | None = setting(None, "This member's PEM certificate for gRPC.", guard=True)
    grpc_key_file: str | None = setting(None, "The key of --grpc-cert-file.", guard=True)
    grpc_server_name: str | None = setting(None, "The name in the nodes' certificates. Default: each one's address.")
    drain_timeout_s: float = setting(120.0, "How long a stopping router or node gives its streams.", minimum=0)
    otlp_traces_endpoint: str | None = setting(None, "Send OpenTelemetry spans to this OTLP/HTTP URL.")
    log_level: str = setting("info", "The lowest level to log.", choices=("debug", "info", "warning", "error"))

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_together("etcd_user", "etcd_password")
        self._require_together("etcd_cert_file", "etcd_key_file")
        self._require_together("grpc_ca_file", "grpc_cert_file", "grpc_key_file")
        if self.otlp_traces_endpoint and not self.otlp_traces_endpoint.startswith(("http://", "https://")):
            raise UserError("--otlp-traces-endpoint must be an http:// or https:// URL, such as http://collector:4318")
        if not re.fullmatch(r"[\w.-]+", self.cluster_name):
            raise UserError("--cluster-name may have only letters, digits, '.', '_' and '-'")


# The names of all settings that are declared with `guard`.
GUARDS = frozenset(
    declared.name for kind in Settings.__subclasses__() for declared in fields(kind) if declared.metadata["guard"]
)
