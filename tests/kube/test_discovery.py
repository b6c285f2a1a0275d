"""How pdctl finds a release, against a real API server."""

import base64
import json
import os
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from pdserve.cli.kube import discovery as kube
from pdserve.cli.kube.discovery import find_release
from pdserve.common.errors import UserError
from tests.support.kubernetes import ControlPlane

# It hands out the tokens in its file, one for each call.
PLUGIN = """
import json, os, pathlib
tokens = pathlib.Path(os.environ["TOKENS"])
first, *rest = tokens.read_text().split()
tokens.write_text(" ".join(rest))
print(json.dumps(json.loads(os.environ["KUBERNETES_EXEC_INFO"]) | {"status": {"token": first}}))
"""


def service(namespace, release, component="router", key="admin"):
    labels = {"name": "pdserve", "component": component, "instance": release}
    annotations = {"admin-secret": "tokens", "admin-secret-key": key, "scheme": "http"}
    metadata = {
        "name": f"{release}-{component}",
        "namespace": namespace,
        "labels": {f"app.kubernetes.io/{name}": value for name, value in labels.items()},
        "annotations": {f"pdserve.io/{name}": value for name, value in annotations.items()},
    }
    spec = {"selector": {"app": release}, "ports": [{"name": "http", "port": 8000}]}
    return {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    secret = {"apiVersion": "v1", "kind": "Secret", "stringData": {"admin": "sesame\n"}}
    items = [
        *({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}} for name in ("one", "two")),
        *(secret | {"metadata": {"name": "tokens", "namespace": name}} for name in ("one", "two")),
        service("one", "chat"),
        service("one", "code", component="node"),
        service("two", "blue"),
        service("two", "green", key="absent"),
    ]
    with ControlPlane(tmp_path_factory.mktemp("plane")) as started:
        started.kubectl("create", "-f", "-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
        yield started


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("KUBECONFIG", raising=False)


@pytest.fixture
def log_in(plane, tmp_path):
    """Writes ~/.kube/config, by default as an administrator in namespace one."""

    def write(user=None, server=None, cluster=None):
        config = json.loads(plane.kubeconfig.read_text())
        config["contexts"][0]["context"]["namespace"] = "one"
        config["users"][0]["user"] = user or {"token": plane.token}
        config["clusters"][0]["cluster"]["server"] = server or plane.url
        config["clusters"][0]["cluster"] |= cluster or {}
        path = tmp_path / ".kube" / "config"
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(config))
        return path

    return write


def test_the_only_release_of_the_context_is_found_with_its_token(log_in):
    log_in()
    release = find_release(None, None)
    assert release.name == "release chat in namespace one"
    assert release.read_token() == "sesame"
    assert find_release("two", "blue").name == "release blue in namespace two"
    with pytest.raises(UserError, match="Secret tokens has no key absent"):
        find_release("two", "green").read_token()


@pytest.mark.parametrize(
    ("namespace", "release", "message"),
    [
        ("two", None, "several releases .* --release: blue, green"),
        ("two", "bleu", "no release bleu .* blue, green"),
        ("default", None, "no pdserve release in namespace default of kube context test"),
    ],
)
def test_an_unclear_choice_is_answered_with_the_options(log_in, namespace, release, message):
    log_in()
    with pytest.raises(UserError, match=message):
        find_release(namespace, release)


def test_having_no_kubeconfig_is_an_error_only_if_kubernetes_was_asked_for():
    assert find_release(None, None) is None
    for arguments in [("one", None), (None, "chat")]:
        with pytest.raises(UserError, match="need a kubeconfig"):
            find_release(*arguments)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("clusters: [", "cannot read the kubeconfig"),
        ("- a list", "cannot read the kubeconfig"),
        ("clusters: [3]", "cannot read the kubeconfig"),
        ("", "no current context"),
        ("{clusters: null, current-context: gone}", "context gone is not fully defined"),
    ],
)
def test_a_broken_kubeconfig_is_explained(tmp_path, monkeypatch, text, message):
    (tmp_path / "config").write_text(text)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    with pytest.raises(UserError, match=message):
        find_release(None, None)


def test_the_files_in_kubeconfig_are_merged_and_the_first_wins(plane, log_in, tmp_path, monkeypatch):
    first = tmp_path / "first"
    (tmp_path / "token").write_text(plane.token)
    first.write_text(json.dumps({"users": [{"name": "test", "user": {"tokenFile": "token"}}]}))
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, [first, tmp_path / "absent", log_in({"token": "bad"})])))
    assert find_release(None, None).read_token() == "sesame"


def test_an_exec_plugin_is_run_once_and_again_when_its_token_is_refused(plane, log_in, tmp_path):
    tokens = tmp_path / "tokens"
    tokens.write_text(f"expired {plane.token}")
    plugin = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": sys.executable,
        "args": ["-c", PLUGIN],
        "env": [{"name": "TOKENS", "value": str(tokens)}],
    }
    log_in({"exec": plugin})
    assert find_release(None, None).read_token() == "sesame"
    with pytest.raises(UserError, match="gave no credentials"):
        find_release(None, None)
    log_in({"exec": plugin | {"command": "./login", "installHint": "Get it from your cloud."}})
    with pytest.raises(UserError, match=r"cannot be run .* Get it from your cloud"):
        find_release(None, None)


def test_a_plugin_that_asks_is_told_of_the_cluster(plane, log_in, tmp_path):
    told = tmp_path / "told"
    answer = json.dumps({"status": {"token": plane.token, "clientCertificateData": ""}})
    plugin = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": "sh",
        "args": ["-c", f"printenv KUBERNETES_EXEC_INFO > {told}; echo '{answer}'"],
        "provideClusterInfo": True,
    }
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "ours"}}
    log_in({"exec": plugin}, cluster={"extensions": [extension]})
    assert find_release(None, None).read_token() == "sesame"
    assert json.loads(told.read_text())["spec"]["cluster"] == {
        "server": plane.url,
        "certificate-authority-data": base64.b64encode(plane.ca_file.read_bytes()).decode(),
        "config": {"audience": "ours"},
    }


def test_a_context_that_impersonates_has_only_that_users_rights(plane, log_in):
    user = {"token": plane.token, "as": "zoë", "as-user-extra": {"example.com/why": ["test"]}}
    log_in(user)
    with pytest.raises(UserError, match='User "zoë" cannot list'):
        find_release(None, None)
    log_in(user | {"as-groups": ["system:masters", "others"]})
    assert find_release(None, None).read_token() == "sesame"


def test_the_certificate_is_checked_against_the_tls_server_name(plane, log_in):
    by_name = f"https://localhost:{plane.port}"
    log_in(server=by_name)
    with pytest.raises(UserError, match="not valid for 'localhost'"):
        find_release(None, None)
    log_in(server=by_name, cluster={"tls-server-name": plane.host})
    assert find_release(None, None).read_token() == "sesame"


def test_each_missing_right_is_named_with_its_fix(plane, log_in):
    log_in({"token": "expired"})
    with pytest.raises(UserError, match="log in again"):
        find_release(None, None)

    plane.kubectl("-n", "one", "create", "serviceaccount", "viewer")
    plane.kubectl("-n", "one", "create", "role", "viewer", "--verb=list", "--resource=services")
    plane.kubectl("-n", "one", "create", "rolebinding", "viewer", "--role=viewer", "--serviceaccount=one:viewer")
    log_in({"token": plane.kubectl("-n", "one", "create", "token", "viewer").strip()})
    with pytest.raises(UserError, match=r"forbidden.*the right to list services"):
        find_release("two", None)
    release = find_release(None, None)
    with pytest.raises(UserError, match=r"forbidden.*--admin-token"):
        release.read_token()
    with pytest.raises(UserError, match=r"forbidden.*get and create services/proxy"):
        release.request("/admin/scale", {}, b"{}", 5)


def test_a_release_with_no_ready_router_says_so(log_in):
    log_in()
    release = find_release(None, None)
    with pytest.raises(UserError, match="no router is ready"):
        release.request("/admin/status", {}, None, 5)
    with pytest.raises(UserError, match="not valid in a header") as caught:
        release.request("/admin/status", {"X-Admin-Token": "ses\name"}, None, 5)
    assert "ses\\name" not in str(caught.value)


def test_a_silent_or_absent_api_server_is_an_error(log_in, monkeypatch):
    monkeypatch.setattr(kube, "_TIMEOUT_S", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        log_in(server=f"https://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(UserError, match=r"no answer from the Kubernetes API server .*timed out"):
            find_release(None, None)
        log_in(server=f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(UserError, match="was sent, but no answer came"):
            find_release(None, None)
    with pytest.raises(UserError, match=r"no answer from the Kubernetes API server .*refused"):
        find_release(None, None)


class Proxy(BaseHTTPRequestHandler):
    """An API server whose one router refuses every request with an echo. The real one won't proxy to loopback."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        echo = [self.command, self.path, self.headers["Authorization"], self.headers["X-Admin-Token"], body]
        services = {"kind": "ServiceList", "items": [service("one", "chat")]}
        status, answer = (401, {"error": echo}) if "/proxy/" in self.path else (200, services)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET


@pytest.mark.parametrize(("method", "body"), [("GET", None), ("POST", b"{}")])
def test_a_routers_own_error_is_returned_as_it_is(log_in, method, body):
    with HTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        log_in({"token": "mine"}, f"http://127.0.0.1:{server.server_port}")
        status, answer = find_release(None, None).request("/admin/events?after=3", {"X-Admin-Token": "t"}, body, 5)
        server.shutdown()
    path = "/api/v1/namespaces/one/services/http:chat-router:http/proxy/admin/events?after=3"
    assert (status, json.loads(answer)) == (401, {"error": [method, path, "Bearer mine", "t", (body or b"").decode()]})


def test_the_clusters_proxy_is_used(log_in):
    with HTTPServer(("127.0.0.1", 0), Proxy) as proxy, socket.socket() as closed:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        closed.bind(("127.0.0.1", 0))
        server = f"http://127.0.0.1:{closed.getsockname()[1]}"
        log_in({"token": "mine"}, server, {"proxy-url": f"http://127.0.0.1:{proxy.server_port}"})
        _, answer = find_release(None, None).request("/admin/status", {}, None, 5)
        proxy.shutdown()
    assert json.loads(answer)["error"][1].startswith(f"{server}/api/")
