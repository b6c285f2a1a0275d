"""The flags of vLLM and FastDeploy that we have no setting for, and what becomes of each.

One that is not listed fails as an unknown option, so nothing is ever passed over unseen.
"""

from dataclasses import dataclass

SYNONYMS = {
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

_NOTHING = ("None", "none", "null", "")
# Other spellings of our values. None means our default.
VALUES: dict[str, dict[str, str | None]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "load-format": {"safetensors": "auto", "hf": "auto"},
    "max-model-len": {"auto": None, "-1": None},
    "quantization": dict.fromkeys(_NOTHING),
    "speculative-config": dict.fromkeys((*_NOTHING, "{}")),
    "kv-cache-dtype": {"float8_e4m3fn": "fp8", "float8_e4m3": "fp8"},
    "device": {"auto": None, "cuda": None},
}


@dataclass(frozen=True)
class Foreign:
    reason: str
    is_switch: bool = False
    refused: bool = False  # It would change results, capacity or who gets in. Otherwise it only earns a warning.
    met: tuple[str, ...] = ()  # values that ask for what we do anyway


def _ignored(reason: str, options: str = "", switches: str = "") -> dict[str, Foreign]:
    return dict.fromkeys(options.split(), Foreign(reason)) | dict.fromkeys(switches.split(), Foreign(reason, True))


def _refused(reason: str, options: str = "", switches: str = "", met: str = "") -> dict[str, Foreign]:
    option = Foreign(reason, refused=True, met=("none", "null", "", *met.split()))
    switch = Foreign(reason, is_switch=True, refused=True, met=("false",))
    return dict.fromkeys(options.split(), option) | dict.fromkeys(switches.split(), switch)


def _always_on(switches: str) -> dict[str, Foreign]:
    return dict.fromkeys(switches.split(), Foreign("it is always on", is_switch=True, met=("true",)))


FOREIGN = {
    **_always_on(
        "enable-auto-tool-choice enable-logprob enable-prompt-tokens-details enable-chunked-prefill enable-reasoning "
        "enable-output-caching async-scheduling enable-overlap-schedule language-model-only"
    ),
    **_ignored(
        "pdserve's processes find each other by themselves",
        "engine-worker-queue-port cache-queue-port pd-comm-port rdma-comm-ports innode-prefill-ports controller-port "
        "data-parallel-rpc-port data-parallel-address data-parallel-backend distributed-executor-backend "
        "master-addr master-port",
        "skip-port-check disable-frontend-multiprocessing",
    ),
    **_ignored(
        "routers place requests, and find their nodes through --etcd",
        "router scheduler-name scheduler-host scheduler-port scheduler-db scheduler-password scheduler-topic "
        "scheduler-ttl",
    ),
    **_ignored("/metrics is on --port", "metrics-port"),
    **_ignored("no code from a model's folder is ever run", "code-revision", "trust-remote-code"),
    **_ignored(
        "there is one loader, for safetensors",
        "load-choices max-parallel-loading-workers safetensors-load-strategy model-loader-extra-config",
        "use-tqdm-on-load",
    ),
    **_ignored(
        "the backend chooses its kernels and graphs; --enforce-eager turns graphs off",
        "compilation-config optimization-level cuda-graph-sizes cudagraph-capture-sizes max-cudagraph-capture-size "
        "max-seq-len-to-capture max-capture-batch-size attention-backend use-warmup num-scheduler-steps",
        "disable-custom-all-reduce enable-custom-all-reduce disable-cascade-attn enable-static-graph-inference",
    ),
    **_ignored(
        "both phases share one KV pool, and --max-num-batched-tokens sizes the chunks",
        "kv-cache-ratio static-decode-blocks prealloc-dec-block-slot-num-threshold max-num-partial-prefills "
        "max-long-partial-prefills long-prefill-token-threshold",
    ),
    **_ignored("blocks are hashed with SHA-256", "prefix-caching-hash-algo"),
    **_ignored("structured output is always on, through llguidance", "guided-decoding-backend"),
    **_ignored("a message's text parts are always joined", "chat-template-content-format"),
    **_ignored(
        "--log-level sets what is logged, which is never a prompt or an answer",
        "uvicorn-log-level max-log-len",
        "disable-log-requests enable-log-requests enable-log-outputs disable-log-stats disable-uvicorn-access-log",
    ),
    **_ignored(
        "only text is served",
        "limit-mm-per-prompt mm-processor-kwargs mm-processor-cache-gb max-encoder-cache max-processor-cache",
    ),
    **_ignored("--drain-timeout-s bounds a shutdown", "timeout-graceful-shutdown"),
    **_refused("nodes that lend KV must agree on its scales, so they are the checkpoint's", "", "calculate-kv-scales"),
    **_refused("the scales of KV are read from the checkpoint's tensors", "quantization-param-path"),
    **_refused("every layer's KV has one type", "kv-cache-dtype-skip-layers"),
    **_refused(
        "give the method and its number of tokens in --speculative-config",
        "speculative-model num-speculative-tokens ngram-prompt-lookup-max ngram-prompt-lookup-min",
    ),
    **_refused(
        "a model is split only by --tensor-parallel-size, within one machine",
        "pipeline-parallel-size decode-context-parallel-size prefill-context-parallel-size nnodes ips",
        met="1",
    ),
    **_refused("use --splitwise-role with --etcd, or `pdctl up`", "kv-transfer-config"),
    **_refused("size the pool with --gpu-memory-utilization or --num-gpu-blocks-override", "kv-cache-memory-bytes"),
    **_refused("weights stay on the device", "cpu-offload-gb", "enable-sleep-mode dynamic-load-weight", met="0"),
    **_refused("--max-waiting bounds the queue", "max-concurrency max-waiting-time", met="-1"),
    **_refused("requests are served in their order", "scheduling-policy", met="fcfs"),
    **_refused("there are no adapters; merge them into the weights", "lora-modules max-loras", "enable-lora"),
    **_refused("only text is generated", "task runner convert", "enable-mm", met="auto generate"),
    **_refused(
        "the tokenizer is the model's own tokenizer.json",
        "tokenizer tokenizer-revision tokenizer-mode",
        "skip-tokenizer-init",
        met="auto hf",
    ),
    **_refused(
        "edit config.json or generation_config.json in a copy of the model's folder",
        "hf-overrides rope-scaling rope-theta override-generation-config",
        "disable-sliding-window",
        met="{}",
    ),
    **_refused("send chat_template_kwargs with each request", "default-chat-template-kwargs", met="{}"),
    **_refused("logprobs are those of the raw logits", "logprobs-mode", met="raw_logprobs"),
    **_refused("a request may ask for up to 20", "max-logprobs", met=" ".join(map(str, range(21)))),
    **_refused("no plugin is loaded", "tool-parser-plugin reasoning-parser-plugin logits-processors middleware"),
    **_refused("set HF_HUB_CACHE", "download-dir"),
    **_refused("set HF_TOKEN", "hf-token"),
    **_refused("a page may use every method and header", "allowed-methods allowed-headers", met="""["*"] ['*']"""),
    **_refused(
        "leave that to a proxy in front of the router", "root-path uds ssl-ca-certs ssl-cert-reqs", "allow-credentials"
    ),
}
