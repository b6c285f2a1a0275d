"""Lists the flags of vLLM and FastDeploy that pdserve has no setting for, and whether each is ignored or refused.

A flag that is not listed here fails as an unknown option, so no flag is ever ignored in silence.
"""

from dataclasses import dataclass

FLAG_ALIASES = {
    "tp": "tensor-parallel-size",
    "dp": "data-parallel-size",
    "pp": "pipeline-parallel-size",
    "ep": "enable-expert-parallel",
    "q": "quantization",
    "cc": "compilation-config",
    "sc": "speculative-config",
    "asc": "workers",
    "api-server-count": "workers",
}

_UNSET_VALUES = ("None", "none", "null", "")
# For each of our flags, the other servers' spellings of its values. None stands for the flag's default.
VALUE_ALIASES: dict[str, dict[str, str | None]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "load-format": {"safetensors": "auto", "hf": "auto"},
    "max-model-len": {"auto": None, "-1": None},
    "quantization": dict.fromkeys(_UNSET_VALUES),
    "speculative-config": dict.fromkeys((*_UNSET_VALUES, "{}")),
    "kv-cache-dtype": {"float8_e4m3fn": "fp8", "float8_e4m3": "fp8"},
    "device": {"auto": None, "cuda": None},
}


@dataclass(frozen=True)
class ForeignFlag:
    reason: str
    is_switch: bool = False
    # A flag is refused if ignoring it would change the results, the capacity or who has access. Others get a warning.
    is_refused: bool = False
    # These values ask for what pdserve does anyway, so they get neither an error nor a warning.
    accepted_values: tuple[str, ...] = ()


def _ignored(reason: str, *, options: str = "", switches: str = "") -> dict[str, ForeignFlag]:
    """Makes entries for flags that get a warning. `options` and `switches` are names, separated by spaces."""
    option = ForeignFlag(reason)
    switch = ForeignFlag(reason, is_switch=True)
    return dict.fromkeys(options.split(), option) | dict.fromkeys(switches.split(), switch)


def _refused(reason: str, *, options: str = "", switches: str = "", accepted: str = "") -> dict[str, ForeignFlag]:
    """Makes entries for flags that are an error, unless they are off, unset or have one of the `accepted` values."""
    option = ForeignFlag(reason, is_refused=True, accepted_values=("none", "null", "", *accepted.split()))
    switch = ForeignFlag(reason, is_switch=True, is_refused=True, accepted_values=("false",))
    return dict.fromkeys(options.split(), option) | dict.fromkeys(switches.split(), switch)


def _always_on(switches: str) -> dict[str, ForeignFlag]:
    switch = ForeignFlag("it is always on", is_switch=True, accepted_values=("true",))
    return dict.fromkeys(switches.split(), switch)


FOREIGN_FLAGS = {
    **_always_on(
        "enable-auto-tool-choice enable-logprob enable-prompt-tokens-details enable-chunked-prefill enable-reasoning "
        "enable-output-caching async-scheduling enable-overlap-schedule"
    ),
    "enable-mm": ForeignFlag("the model's files decide", is_switch=True, accepted_values=("true", "false")),
    **_ignored(
        "pdserve's processes find each other by themselves",
        options="engine-worker-queue-port cache-queue-port pd-comm-port rdma-comm-ports innode-prefill-ports "
        "controller-port data-parallel-rpc-port data-parallel-address data-parallel-backend "
        "distributed-executor-backend master-addr master-port",
        switches="skip-port-check disable-frontend-multiprocessing",
    ),
    **_ignored(
        "routers place requests, and find their nodes through --etcd",
        options="router scheduler-name scheduler-host scheduler-port scheduler-db scheduler-password scheduler-topic "
        "scheduler-ttl",
    ),
    **_ignored("/metrics is on --port", options="metrics-port"),
    **_ignored("no code from a model's folder is ever run", options="code-revision", switches="trust-remote-code"),
    **_ignored(
        "there is one loader, for safetensors",
        options="load-choices max-parallel-loading-workers safetensors-load-strategy model-loader-extra-config",
        switches="use-tqdm-on-load",
    ),
    **_ignored(
        "the backend chooses its kernels and graphs; --enforce-eager turns graphs off",
        options="compilation-config optimization-level cuda-graph-sizes cudagraph-capture-sizes "
        "max-cudagraph-capture-size max-seq-len-to-capture max-capture-batch-size attention-backend use-warmup "
        "num-scheduler-steps",
        switches="disable-custom-all-reduce enable-custom-all-reduce disable-cascade-attn "
        "enable-static-graph-inference",
    ),
    **_ignored(
        "both phases share one KV pool, and --max-num-batched-tokens sizes the chunks",
        options="kv-cache-ratio static-decode-blocks prealloc-dec-block-slot-num-threshold max-num-partial-prefills "
        "max-long-partial-prefills long-prefill-token-threshold",
    ),
    **_ignored("blocks are hashed with SHA-256", options="prefix-caching-hash-algo"),
    **_ignored("structured output is always on, through llguidance", options="guided-decoding-backend"),
    **_ignored("a message's text parts are always joined", options="chat-template-content-format"),
    **_ignored(
        "--log-level sets what is logged, which is never a prompt or an answer",
        options="uvicorn-log-level max-log-len",
        switches="disable-log-requests enable-log-requests enable-log-outputs disable-log-stats "
        "disable-uvicorn-access-log",
    ),
    **_ignored("a router's cache of pixels has a fixed size", options="mm-processor-cache-gb max-processor-cache"),
    **_ignored("--drain-timeout-s bounds a shutdown", options="timeout-graceful-shutdown"),
    **_refused(
        "nodes that lend KV must agree on its scales, so they are the checkpoint's", switches="calculate-kv-scales"
    ),
    **_refused("the scales of KV are read from the checkpoint's tensors", options="quantization-param-path"),
    **_refused("every layer's KV has one type", options="kv-cache-dtype-skip-layers"),
    **_refused(
        "give the method and its number of tokens in --speculative-config",
        options="speculative-model num-speculative-tokens ngram-prompt-lookup-max ngram-prompt-lookup-min",
    ),
    **_refused(
        "a model is split only by --tensor-parallel-size, within one machine",
        options="pipeline-parallel-size decode-context-parallel-size prefill-context-parallel-size nnodes ips",
        accepted="1",
    ),
    **_refused("use --splitwise-role with --etcd, or `pdctl up`", options="kv-transfer-config"),
    **_refused(
        "size the pool with --gpu-memory-utilization or --num-gpu-blocks-override", options="kv-cache-memory-bytes"
    ),
    **_refused(
        "weights stay on the device",
        options="cpu-offload-gb",
        switches="enable-sleep-mode dynamic-load-weight",
        accepted="0",
    ),
    **_refused("--max-waiting bounds the queue", options="max-concurrency max-waiting-time", accepted="-1"),
    **_refused("requests are served in their order", options="scheduling-policy", accepted="fcfs"),
    **_refused(
        "there are no adapters; merge them into the weights", options="lora-modules max-loras", switches="enable-lora"
    ),
    **_refused("only text is generated", options="task runner convert", accepted="auto generate"),
    **_refused("choose a video's frames with --mm-processor-kwargs", options="media-io-kwargs", accepted="{}"),
    **_refused(
        "the tokenizer is the model's own tokenizer.json",
        options="tokenizer tokenizer-revision tokenizer-mode",
        switches="skip-tokenizer-init",
        accepted="auto hf",
    ),
    **_refused(
        "edit config.json or generation_config.json in a copy of the model's folder",
        options="hf-overrides rope-scaling rope-theta override-generation-config",
        switches="disable-sliding-window",
        accepted="{}",
    ),
    **_refused("send chat_template_kwargs with each request", options="default-chat-template-kwargs", accepted="{}"),
    **_refused("logprobs are those of the raw logits", options="logprobs-mode", accepted="raw_logprobs"),
    **_refused("a request may ask for up to 20", options="max-logprobs", accepted=" ".join(map(str, range(21)))),
    **_refused(
        "no plugin is loaded", options="tool-parser-plugin reasoning-parser-plugin logits-processors middleware"
    ),
    **_refused("set HF_HUB_CACHE", options="download-dir"),
    **_refused("set HF_TOKEN", options="hf-token"),
    **_refused(
        "a page may use every method and header", options="allowed-methods allowed-headers", accepted="""["*"] ['*']"""
    ),
    **_refused(
        "leave that to a proxy in front of the router",
        options="uds ssl-ca-certs ssl-cert-reqs",
        switches="allow-credentials",
    ),
}
