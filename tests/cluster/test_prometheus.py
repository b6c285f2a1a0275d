"""The dashboard, the alert rules and their docs, against a real Prometheus that scrapes a real cluster."""

import http.client
import json
import math
import re
import time
from contextlib import closing
from urllib.parse import urlencode

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.client import wait_until
from tests.support.cluster import ROOT, up
from tests.support.etcd import BIN
from tests.support.ports import free_port
from tests.support.processes import start_child
from tests.support.simulated import SIM_FLAGS

RULE_FILE = ROOT / "deploy/helm/files/alerts.yaml"
RULES = [rule for group in yaml.safe_load(RULE_FILE.read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((ROOT / "deploy/helm/files/dashboard.json").read_text())
QUERIES = {
    (panel["title"], target["legendFormat"]): target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel["targets"]
}
# One cluster is scraped as three: with no namespace, as if it had two routers, and as if it had none.
BARE, TWO_ROUTERS, NO_ROUTER = "", "two-routers", "no-router"


def get(port, route):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("GET", route)
        return connection.getresponse().read().decode()


class Prometheus:
    def __init__(self, folder, router_port, node_port):
        self.port, self.scraped_ports = free_port(), (router_port, node_port)

        def job(name, port, *copies):
            targets = [
                {"targets": [f"127.0.0.1:{port}"], "labels": {"namespace": namespace, "instance": f"{name}-{number}"}}
                for number, namespace in enumerate(copies)
            ]
            return {"job_name": name, "static_configs": targets}

        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(RULE_FILE)],
            "scrape_configs": [
                job("pdserve-router", router_port, BARE, TWO_ROUTERS, TWO_ROUTERS),
                job("pdserve-node", node_port, BARE, TWO_ROUTERS, NO_ROUTER),
            ],
        }
        (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
        assert (BIN / "prometheus").exists(), "Prometheus is missing: run scripts/install_tools.py"
        self._log = folder / "prometheus.log"
        with self._log.open("wb") as log:
            command = [
                BIN / "prometheus",
                "--config.file=prometheus.yaml",
                f"--web.listen-address=127.0.0.1:{self.port}",
            ]
            self._process = start_child(command, cwd=folder, stdout=log, stderr=log)

    def close(self):
        self._process.kill()
        self._process.wait()

    def wait_until_ready(self):
        wait_until(lambda: "Server is ready" in self._log.read_text() or self._process.poll() is not None)
        assert self._process.poll() is None, self._log.read_text()

    def api(self, route, **parameters):
        answer = json.loads(get(self.port, f"/api/v1/{route}?{urlencode(parameters)}"))
        assert answer["status"] == "success" and not answer.get("warnings"), (parameters, answer)
        return answer["data"]

    def query(self, expression, namespace=".*", **parameters):
        """The values by their labels' values, with the variables filled in as Grafana would."""
        expression = expression.replace("$namespace", namespace).replace("$__rate_interval", "5m")
        series = self.api("query", query=expression, **parameters)["result"]
        return {",".join(each["metric"].values()): float(each["value"][1]) for each in series}

    def catch_up(self):
        """Returns a time at which every target's latest scrape was a good one, made since this call."""
        since = time.time()

        def caught_up():
            time.sleep(0.2)
            now = time.time()
            return self.query(f"count(up == 1 and timestamp(up) > {since})", time=now) == {"": 6} and now

        return wait_until(caught_up, what="a scrape of every target")

    def rules(self):
        return [rule for group in self.api("rules")["groups"] for rule in group["rules"]]

    def pending(self, name):
        time.sleep(0.1)  # Callers poll this, and scrapes need the CPU.
        alerts = [alert for alert in self.api("alerts")["alerts"] if alert["labels"]["alertname"] == name]
        return {
            alert["labels"].get("namespace", BARE): alert["annotations"]["summary"]
            for alert in alerts
            if alert["state"] == "pending"
        }


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    with closing(Prometheus(tmp_path_factory.mktemp("prometheus"), free_port(), free_port())) as server:
        yield server


@pytest.fixture(scope="module")
def router(tmp_path_factory, tiny_model, prometheus):
    """Starts after Prometheus, so that the seconds before its first scrape pass while the model loads."""
    router_port, node_port = prometheus.scraped_ports
    flags = [f"--model={tiny_model}", f"--port={router_port}", f"--http-port={node_port}", "--node-wait-s=0.5"]
    with up(tmp_path_factory.mktemp("scraped"), *flags, *SIM_FLAGS) as endpoint:
        prometheus.wait_until_ready()
        yield endpoint


@pytest.fixture(scope="module")
def after_traffic(router, prometheus):
    """The time to query at. A series is born with its first count, so a rate needs a second round."""
    for token in (10, 20):
        router.ask([token] * 50).result()
        router.settled()
        now = prometheus.catch_up()
    return now


def metric_names(expression):
    """What is left of PromQL without its matchers, ranges, label lists, functions, operators and numbers."""
    bare = re.sub(r"\{.*?\}|\[.*?\]|\b(by|without|on|ignoring|group_left|group_right) ?\(.*?\)", " ", expression)
    return set(re.findall(r"(?<![\w:.])[a-zA-Z_][\w:]*+(?!\s*\()", bare)) - {"and", "or", "unless"}


def test_every_metric_that_a_query_names_is_scraped(prometheus, after_traffic):
    scraped = set(prometheus.api("label/__name__/values", end=after_traffic))
    for expression in [*QUERIES.values(), *(rule["expr"] for rule in RULES)]:
        names = metric_names(expression)
        assert names and not names - scraped, expression


@pytest.mark.parametrize("namespace", [".*", BARE, TWO_ROUTERS])
def test_every_dashboard_query_returns_numbers(prometheus, after_traffic, namespace):
    assert len(QUERIES) == sum(len(panel["targets"]) for panel in DASHBOARD["panels"])
    for name, expression in QUERIES.items():
        values = prometheus.query(expression, namespace, time=after_traffic).values()
        assert values and all(map(math.isfinite, values)), (name, values)


def test_the_namespace_variable_offers_the_clusters(prometheus, after_traffic):
    (variable,) = [each for each in DASHBOARD["templating"]["list"] if each["type"] == "query"]
    metric, label = re.fullmatch(r"label_values\((\S+), (\w+)\)", variable["query"]).groups()
    assert prometheus.api(f"label/{label}/values", end=after_traffic, **{"match[]": metric}) == [TWO_ROUTERS]
    assert variable["allValue"] == ".*"  # Grafana's own "All" lists the values, which leaves out series with none.


@pytest.mark.parametrize(("namespace", "clusters"), [(BARE, 1), (TWO_ROUTERS, 1), (f"|{TWO_ROUTERS}", 2)])
def test_copies_of_a_series_count_once(router, prometheus, after_traffic, namespace, clusters):
    def total(*name):
        # A rate is an estimate, but the counter under it can be compared exactly.
        expression = re.sub(r"rate\(([^()]*)\[\$__rate_interval\]\)", r"\1", QUERIES[name])
        return prometheus.query(expression, namespace, time=after_traffic)

    received = sum(node["kv_bytes_received"] for node in router.nodes().values())
    assert received and total("KV moved", "{{path}}") == {"shm": clusters * received}
    assert total("KV moved", "{{path}} transfers") == {"shm": clusters * 2}
    assert total("Tokens a second", "prompt, computed") == {"": clusters * 100}
    for legend in ("{{role}} ready", "{{role}} wanted"):
        assert total("Nodes", legend) == {"prefill": clusters, "decode": clusters, "mixed": 0}


def test_every_rule_is_evaluated_and_has_something_to_compare(prometheus, after_traffic):
    wait_until(lambda: all(rule["health"] != "unknown" for rule in prometheus.rules()))
    assert {rule["name"]: rule["health"] for rule in prometheus.rules()} == {rule["alert"]: "ok" for rule in RULES}
    for rule in RULES:
        # A rule whose labels match nothing is healthy too, and never fires.
        measured = re.sub(r"(>|==) [\d.]+\s*$", "", rule["expr"])
        assert prometheus.query(measured, time=after_traffic), rule["alert"]


def test_every_exported_metric_is_documented(prometheus, after_traffic):
    pages = [get(port, "/metrics") for port in prometheus.scraped_ports]
    exported = {
        family.name + "_total" * (family.type == "counter")
        for page in pages
        for family in text_string_to_metric_families(page)
    }
    rows = [line for line in (ROOT / "docs/reference/monitoring.md").read_text().splitlines() if line.startswith("|")]
    assert exported == set(re.findall(r"`((?:vllm|pdserve):\w+)`", "\n".join(rows)))


def test_every_alert_links_to_its_section_of_the_runbook():
    sections = re.findall(r"^## (Pdserve\w+)$", (ROOT / "docs/reference/runbook.md").read_text(), re.MULTILINE)
    links = {rule["alert"]: rule["annotations"]["runbook_url"] for rule in RULES}
    assert links == {name: f"docs/reference/runbook.md#{name.lower()}" for name in sections}


def test_alerts_go_pending_in_the_clusters_that_meet_their_conditions(router, prometheus, prompt, after_traffic):
    summaries = {
        "PdserveNoReadyNode": "No router has a ready node.",
        "PdserveNodesMissing": r"Ready (prefill|decode) nodes are 1 short of the wanted count.",
        "PdserveRequestsFailing": r"[\d.]+% of requests fail.",
    }
    wait_until(lambda: prometheus.pending("PdserveNoRouter").keys() == {NO_ROUTER})
    wait_until(lambda: not any(map(prometheus.pending, summaries)))

    for node in router.nodes():
        router.drain(node)
        router.wait_for_state(node, "drained")
    assert "no node is ready" in router.ask(prompt(50)).join().error

    def pending_in_both(name):
        alerts = prometheus.pending(name)
        return alerts.keys() == {BARE, TWO_ROUTERS} and alerts

    for name, summary in summaries.items():
        alerts = wait_until(lambda name=name: pending_in_both(name), what=name)
        assert all(re.fullmatch(summary, text) for text in alerts.values()), alerts
