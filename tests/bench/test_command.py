import json
import signal
import subprocess
import sys

import pytest

from pdserve.common.errors import UserError

SMALL = ("--num-prompts", "3", "--input-len", "10", "--output-len", "4")


def test_a_table_is_the_default(invoke):
    result = invoke(*SMALL)
    assert result.exit_code == 0
    assert "3 completed, 0 failed" in result.stdout
    assert "Output    12 tokens" in result.stdout


def test_json_is_alone_on_stdout_and_has_null_for_what_was_not_measured(invoke):
    report = json.loads(invoke("--random-output-len", "1", "--request-rate", "inf", "--json").stdout)
    assert (report["version"], report["model"], report["completed"], report["input_tokens"]) == (1, "first", 32, 8192)
    assert report["ttft_ms"]["p99"] > 0
    assert report["tpot_ms"] == dict.fromkeys(["mean", "p50", "p90", "p99", "max"])


@pytest.mark.parametrize("flags", [SMALL, ("--find-goodput", "--slo-itl-ms=50", "--warmup=0", "--duration=0.1")])
def test_a_server_with_simulated_nodes_is_labelled_in_every_form(invoke, server, tmp_path, flags):
    server.quota = 0
    assert "Simulated" not in invoke(*flags).stdout
    server.models[0]["simulated"] = True
    assert invoke(*flags, "--model=default", "--html", str(tmp_path / "run.html")).stdout.startswith("Simulated: ")
    assert "Simulated: " in (tmp_path / "run.html").read_text()
    assert json.loads(invoke(*flags, "--json").stdout)["simulated"] is True


def test_prompts_repeat_only_when_the_seed_is_given(invoke, server):
    seed = json.loads(invoke("--num-prompts", "1", "--json").stdout)["seed"]
    invoke("--num-prompts", "1")
    invoke("--num-prompts", "1", "--seed", str(seed))
    first, fresh, repeated = (body["prompt"] for body in server.bodies)
    assert first == repeated != fresh


@pytest.mark.parametrize("flags", [["--text-prompts"], ["--endpoint", "/v1/chat/completions"]])
def test_text_prompts_have_a_word_for_each_token(invoke, server, flags):
    assert json.loads(invoke(*SMALL, *flags, "--json").stdout)["input_tokens"] == 30
    body = server.bodies[0]
    assert isinstance(body["prompt"] if flags == ["--text-prompts"] else body["messages"][0]["content"], str)


def test_failures_are_listed_as_plain_text_and_set_the_exit_status(invoke, server):
    server.faults = {4: "refuse"}
    result = invoke(*SMALL)
    assert result.exit_code == 1
    assert "3  HTTP 503: [/bold] no [2Jroom" in result.stdout


def test_overlong_requests_in_a_trace_are_announced_and_counted(invoke, trace):
    path = trace((0, 10, 2), (1000, 5000, 2), (2000, 20, 2), (9000, 40, 2))
    result = invoke("--trace", path, "--duration", "5", "--speed", "100", "--json")
    report = json.loads(result.stdout)
    assert "Of 3 requests, 1 will count as failed" in result.stderr
    assert (result.exit_code, report["completed"], report["failed"], report["input_tokens"]) == (1, 2, 1, 30)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--speed", "2"], "--speed needs --trace"),
        (["--trace", "any", "--num-prompts", "5"], "--num-prompts cannot be used with --trace"),
        (["--find-goodput"], "--find-goodput needs --slo-ttft-ms"),
        (["--find-goodput", "--slo-itl-ms=9", "--max-concurrency=2"], "cannot be used with --find-goodput"),
        (["--find-goodput", "--slo-itl-ms=9", "--duration=inf"], "--duration must be a finite"),
        (["--slo-ttft-ms", "0"], "--slo-ttft-ms must be above 0"),
        (["--warmup", "5"], "--warmup needs --find-goodput"),
        (["--trace", "any", "--speed", "2", "--request-rate", "5"], "both set a trace's rate"),
        (["--html", "/no/such/folder/report.html"], "there is no folder /no/such/folder"),
        (["--html", "."], "is a folder"),
        (["--url", "http://127.0.0.1:99999"], "--url is not a URL: Port out of range"),
        (["--model", "\udcff"], "bytes that are not UTF-8"),
        (["--request-rate", "0"], "--request-rate must be above 0"),
        (["--request-rate", "nan"], "--request-rate must be above 0"),
        (["--input-len", "2000"], "every request is longer than the server's max_model_len of 2000"),
    ],
)
def test_flags_that_cannot_work_are_refused_before_any_request(invoke, server, flags, message):
    with pytest.raises(UserError, match=message):
        invoke(*flags)
    assert server.bodies == []


def test_ctrl_c_reports_what_finished(server, trace, pytestconfig):
    server.faults = {3: "stall"}
    # A test run in the background of a shell hands down an ignored SIGINT.
    script = (
        "import signal, typer; from pdserve.cli.commands.bench import bench;"
        "signal.signal(signal.SIGINT, signal.default_int_handler); typer.run(bench)"
    )
    flags = ["--url", server.url, "--trace", trace((0, 5, 2), (0, 5, 3), (0, 5, 2)), "--max-concurrency", "1", "--json"]
    command = [sys.executable, "-c", script, *flags]
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE) as process:
        try:
            assert server.stalled.wait(60)
            process.send_signal(signal.SIGINT)
            report = json.loads(process.communicate(timeout=60)[0])
        finally:
            process.kill()
    assert process.returncode == 130
    assert (report["interrupted"], report["requests"], report["completed"], report["failed"]) == (True, 3, 1, 0)


def test_importing_the_command_loads_nothing_heavy(pytestconfig):
    script = "import sys, pdserve.cli.commands.bench; print(*{'aiohttp', 'numpy', 'pdserve.bench'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=pytestconfig.rootpath).split() == []
