"""`pdctl serve` with the command lines and config files of vLLM and FastDeploy."""

import json
import shlex
from dataclasses import asdict

import pytest
from typer.testing import CliRunner

from pdserve.cli.app import make_app
from pdserve.cli.commands import launch
from pdserve.common.errors import UserError


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Returns what would have been started, as one dict of settings, with the warnings."""
    started = {}

    def record(template, **more):
        for group in (template.model, template.engine, template.node, template.cluster):
            started.update(asdict(group))
        started.update(more)

    monkeypatch.setattr(
        launch, "_run_locally", lambda roles, template, routing, *_: record(template, roles=roles, **asdict(routing))
    )
    monkeypatch.setattr(launch, "_run_nodes", lambda config, count: record(config, nodes=[config.role] * count))

    def run(line, config=None, command="serve", **env):
        arguments = [command, *shlex.split(line)]
        if config is not None:
            (tmp_path / "flags.yaml").write_text(config)
            arguments += ["--config", str(tmp_path / "flags.yaml")]
        started.clear()
        result = CliRunner().invoke(make_app(command), arguments, env=env, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return started | {"warnings": result.stderr}

    return run


def has(started, **expected):
    return {name: started[name] for name in expected} == expected


def test_a_vllm_command_line(serve):
    started = serve(
        "--trust-remote-code Qwen/Qwen3-8B -tp 2 -dp=3 --dtype half --max_model_len 32k --max-num-batched-tokens 8K "
        "--no-enable-prefix-caching --enable-auto-tool-choice --tool-call-parser hermes --api-server-count 2 -O3 "
        "--kv-cache-dtype auto -pp 1 --tokenizer Qwen/Qwen3-8B --served-model-name=a_b --limit-mm-per-prompt.image 0"
    )
    assert has(started, model="Qwen/Qwen3-8B", tensor_parallel_size=2, roles=["mixed"] * 3, dtype="float16", workers=2)
    assert has(started, max_model_len=32000, max_num_batched_tokens=8192, enable_prefix_caching=False)
    assert has(started, served_model_name="a_b", tool_call_parser="hermes")
    warned = [line.split()[2] for line in started["warnings"].splitlines()]
    assert warned == ["--trust-remote-code:", "--optimization-level:"]
    assert has(started, limit_mm_per_prompt='{"image": 0}')


def test_the_media_flags_of_other_servers(serve):
    started = serve("--enable-mm --mm-processor-kwargs.max_pixels 5000 --allowed-media-domains a.example b.example a/b")
    assert has(started, mm_processor_kwargs='{"max_pixels": 5000}', allowed_media_domains="a.example,b.example")
    assert has(started, model="a/b", warnings="")
    assert has(serve("--language-model-only"), limit_mm_per_prompt="image=0,video=0")


def test_further_dots_lead_into_inner_objects(serve):
    flag = "--mm-processor-kwargs"
    started = serve(
        f"""{flag} '{{"size": {{"shortest_edge": 1, "longest_edge": 2}}}}' {flag}.size.longest_edge 9 """
        f"{flag}.videos_kwargs.size.longest-edge=7 {flag}.videos_kwargs.fps 1"
    )
    expected = '{"size": {"shortest_edge": 1, "longest_edge": 9}, '
    expected += '"videos_kwargs": {"size": {"longest_edge": 7}, "fps": 1}}'
    assert has(started, mm_processor_kwargs=expected)


def test_a_fastdeploy_command_line(serve):
    started = serve(
        "--model baidu/ERNIE --port 8180 --metrics-port 8181 --engine-worker-queue-port 8182 --cache-queue-port 8183 "
        """--load-choices default_v1 --graph-optimization-config '{"use_cudagraph": false, "graph_opt_level": 1}'"""
    )
    assert has(started, model="baidu/ERNIE", port=8180, enforce_eager=True, roles=["mixed"])
    assert len(started["warnings"].splitlines()) == 5 and "graph_opt_level" in started["warnings"]


def test_a_splitwise_role_runs_nodes_only(serve):
    started = serve("m --splitwise-role prefill --etcd e:2379 --port 8180 --host 0.0.0.0 -dp 2 --api-key sk-secret")
    assert has(started, nodes=["prefill"] * 2, node_port=8180, node_host="0.0.0.0", etcd="e:2379")
    assert "ignoring --api-key" in started["warnings"] and "sk-secret" not in started["warnings"]


def test_the_command_line_wins_over_the_file_and_the_file_over_variables(serve):
    config = """
model: from-file
revision: 1.10
max_model_len: 4096
max-num-seqs: 8
served-model-name: [only]
enable_prefix_caching: False
graph_optimization_config: {use_cudagraph: false}
quantization: null
enable_mm: false
"""
    started = serve("", config, PDCTL_MAX_NUM_SEQS="9", PDCTL_BLOCK_SIZE="32")
    assert has(started, model="from-file", revision="1.10", max_model_len=4096, max_num_seqs=8, block_size=32)
    assert has(started, served_model_name="only", enable_prefix_caching=False, enforce_eager=True, warnings="")
    started = serve("given --max-model-len -1 --enable-prefix-caching --use-cudagraph", config)
    assert has(started, model="given", max_model_len=None, enable_prefix_caching=True, enforce_eager=False)


NGRAM = {"method": "ngram", "num_speculative_tokens": 3}


@pytest.mark.parametrize("command", ["serve", "up", "node"])
@pytest.mark.parametrize(
    "line",
    [
        f"--speculative-config '{json.dumps(NGRAM)}'",
        "--speculative-config.method ngram --speculative_config.num-speculative-tokens=3",
        """--speculative-config='{"method": "mtp", "num_speculative_tokens": 3}' --speculative-config.method=ngram""",
        f"--speculative-config.model x --speculative-config '{json.dumps(NGRAM)}'",
    ],
)
def test_an_object_comes_whole_or_a_member_at_a_time(serve, command, line):
    started = serve(f"{line} --block-size 32", command=command, PDCTL_SPECULATIVE_CONFIG='{"method": "other"}')
    assert (json.loads(started["speculative_config"]), started["block_size"]) == (NGRAM, 32)


def test_an_object_comes_from_a_file_or_a_variable_too(serve):
    for started in (
        serve("", "speculative_config:\n  method: ngram\n  num_speculative_tokens: 3"),
        serve("", "speculative-config.method: ngram\nspeculative-config.num_speculative_tokens: 3"),
        serve("", f"speculative-config: '{json.dumps(NGRAM)}'"),
        serve("-sc.num_speculative_tokens 3", "speculative-config: {method: ngram, num_speculative_tokens: 9}"),
        serve("", PDCTL_SPECULATIVE_CONFIG=json.dumps(NGRAM)),
    ):
        assert json.loads(started["speculative_config"]) == NGRAM
    assert has(serve("-sc {} -q None", "quantization: wint8"), speculative_config=None, quantization=None)


def test_both_servers_ways_to_quantize(serve):
    mixed = {"quantization": "mix_quant", "dense_quant_type": "wint8", "kv_cache_quant_type": "float8_e4m3fn"}
    for started in (
        serve("-q wint8 --kv_cache_dtype fp8"),
        serve(f"--quantization '{json.dumps(mixed)}'"),
        serve("", f"quantization: {json.dumps(mixed | {'moe_quant_type': 'wint8'})}"),
        serve("""-q '{"quantization": "wint8"}'""", PDCTL_KV_CACHE_DTYPE="fp8"),
    ):
        assert has(started, quantization="wint8", kv_cache_dtype="fp8", warnings="")


@pytest.mark.parametrize("variable", ["VLLM_API_KEY", "FD_API_KEY"])
def test_a_key_in_the_other_servers_variable_still_guards(serve, variable):
    foreign = {variable: "theirs"}
    assert serve("m", **foreign)["api_key"] == "theirs"
    assert serve("--api-key ours m", **foreign)["api_key"] == serve("m", PDCTL_API_KEY="ours", **foreign)["api_key"]
    with pytest.raises(UserError, match="FD_API_KEY has several keys"):
        serve("m", FD_API_KEY="a,b")


def test_no_flag_is_lost_without_a_word(serve):
    started = serve("--seed 1 --graph-optimization-config.use_cudagraph false --graph-optimization-config.level 1")
    assert started["enforce_eager"] and "--seed is only for" in started["warnings"] and "level" in started["warnings"]
    assert "--max-model-len" in CliRunner().invoke(make_app(), ["serve", "m", "-h"]).stdout


@pytest.mark.parametrize(
    ("line", "config", "cause"),
    [
        ("-pp 2", None, "--pipeline-parallel-size is not supported"),
        ("--enable-lora", None, "--enable-lora is not supported"),
        ("m --tokenizer other", None, "--tokenizer is not supported"),
        ("--hf-overrides.rope_theta 5", None, "--hf-overrides is not supported"),
        ("--max-model-length 5", None, "did you mean --max-model-len"),
        ("m --served-model-name a ''", None, "--served-model-name must not be empty"),
        ("", "served-model-name: [a, [b]]", "takes a name, or a list of names"),
        ("--api-key a b --model m", None, "the model is given twice"),
        ("--api-key a b", "model: m", "a word too many after --api-key"),
        ("--api-key a --api-key b", None, "--api-keys-file"),
        ("--port --enforce-eager", None, "--port needs a value"),
        ("--splitwise-role decode", None, "needs --etcd"),
        ("--graph-optimization-config {", None, "not valid JSON"),
        ("-sc [] -sc.method ngram", None, "--speculative-config must be an object"),
        ("--num-speculative-tokens 3", None, "in --speculative-config"),
        ("--kv-cache-dtype fp8_e5m2", None, "--kv-cache-dtype must be one of auto, fp8, fp8_e4m3, not 'fp8_e5m2'"),
        ("--kv-cache-dtype fp8 --backend sim", None, "--kv-cache-dtype is not supported on the sim backend"),
        ("--calculate-kv-scales", None, "--calculate-kv-scales is not supported"),
        ("", "quantization: {kv_cache_quant_type: int8}", "not 'int8'"),
        ("", "quantization: {dense_quant_type: wint8, moe_quant_type: wint4}", "one scheme for all layers"),
        ("", "quantization: {quantization: wint8, hadamard_block_size: 64}", "not supported: hadamard_block_size"),
        ("--config /no/such.yaml", None, "cannot read /no/such.yaml"),
        ("", "cpu_offload_gb: 4", "--cpu-offload-gb is not supported"),
        ("", "enable_warp: true", "flags.yaml: enable_warp is not a flag"),
        ("", "max_model_len: 1\nmax-model-len: 2", "gives --max-model-len a second time"),
        ("", "enforce-eager: maybe", "must be true or false"),
        ("", "api-key: [a, b]", "--api-key takes one plain value"),
        ("", "", "must have a line for each flag"),
        ("", "- --port", "must have a line for each flag"),
    ],
)
def test_what_cannot_be_honoured_fails_by_name(serve, line, config, cause):
    with pytest.raises(UserError, match=cause):
        serve(line, config)


SECRETS = ["api-key", "api-keys-file", "admin-token", "redis", "cluster-token", "etcd-user", "etcd-password"]
SECRETS += ["ssl-certfile", "ssl-keyfile"]
SECRETS += [f"{use}-{kind}-file" for use in ("etcd", "grpc") for kind in ("ca", "cert", "key")]


@pytest.mark.parametrize("name", [*SECRETS, "api_key", "ssl_keyfile", "ssl-ca-certs"])
def test_a_blank_secret_in_a_file_is_an_error(serve, name):
    with pytest.raises(UserError, match=f"flags.yaml leaves {name.replace('_', '-')} blank"):
        serve("m", f"{name}:\n")


@pytest.mark.parametrize("blank", ["null", "~", "''", '" \\t"', "[]", "['']", "[null]", "{}", "#abc", "|\n", "\n  -"])
def test_every_way_to_leave_a_key_blank_in_a_file_is_an_error(serve, blank):
    with pytest.raises(UserError, match="leaves api-key blank"):
        serve("m", f"api-key: {blank}\n", VLLM_API_KEY="another")


@pytest.mark.parametrize("name", SECRETS)
def test_a_blank_secret_in_a_variable_or_a_flag_is_an_error(serve, name):
    variable = "PDCTL_" + name.upper().replace("-", "_")
    with pytest.raises(UserError, match=f"{variable} is set but blank"):
        serve("", command="up", **{variable: ""})
    with pytest.raises(UserError, match=f"--{name} must not be empty"):
        serve(f"--{name} ' '", command="up")


@pytest.mark.parametrize("variable", ["PDCTL_API_KEY", "VLLM_API_KEY", "FD_API_KEY"])
@pytest.mark.parametrize("blank", ["", " \n"])
def test_a_blank_key_variable_is_an_error_unless_a_flag_gives_the_key(serve, variable, blank):
    with pytest.raises(UserError, match=f"{variable} is set but blank"):
        serve("m", **{variable: blank})
    assert serve("m --api-key k", **{variable: blank})["api_key"] == "k"


def test_a_blank_name_of_the_config_file_is_an_error(serve):
    with pytest.raises(UserError, match="--config must not be empty"):
        serve("m --config ''")


def test_other_settings_may_still_be_blank(serve):
    assert has(serve("m", "revision:\n", PDCTL_CHAT_TEMPLATE=""), revision=None, chat_template=None)


@pytest.mark.parametrize(
    ("command", "line", "config", "aliases"),
    [
        ("serve", "m --served-model-name a b c,d --port 1", None, ["b", "c,d"]),
        ("serve", "--served-model-name a b --model m", None, ["b"]),
        ("serve", "--served-model-name a m", None, None),
        ("serve", "--served-model-name=a m", None, None),
        ("serve", "--served-model-name a b", "model: m", ["b"]),
        ("serve", "m", "served-model-name: [a, b]", ["b"]),
        ("serve", "m --served-model-name a", "served-model-name: [x, y]", None),
        ("up", "--served-model-name a b --model m", None, ["b"]),
        ("node", "--model m --served-model-name x y --served-model-name=a", None, None),
    ],
)
def test_a_model_may_have_several_names(serve, command, line, config, aliases):
    assert has(serve(line, config, command), model="m", served_model_name="a", served_model_aliases=aliases)


def test_the_idle_timeout_is_long_and_follows_vllms_variable_unless_ours_is_given(serve):
    assert serve("")["http_timeout_keep_alive"] > 90
    vllm = {"VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "7"}
    assert has(serve("--root-path /llm", **vllm), http_timeout_keep_alive=7, root_path="/llm")
    assert has(serve("--http-timeout-keep-alive 8", **vllm), http_timeout_keep_alive=8)
    assert has(serve("", PDCTL_HTTP_TIMEOUT_KEEP_ALIVE="9", **vllm), http_timeout_keep_alive=9)
