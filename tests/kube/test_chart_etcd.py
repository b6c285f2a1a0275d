"""The chart's etcd commands, run with a real etcd on loopback and the certificate that the chart generates."""

import base64
import http.client
import re
import shutil
import ssl
import subprocess
from contextlib import closing

import pytest

from tests.kube.rendering import CHART, EXAMPLES, container_of, node_pod, render, router_pod
from tests.support.certificates import make_certificates
from tests.support.client import wait_until
from tests.support.etcd import BIN, START_TIMEOUT_S
from tests.support.ports import free_port
from tests.support.processes import start_child

CLIENT_PORT = "2379"
PEER_PORT = "2380"
TLS_MOUNT = "/etc/pdserve/etcd"
# Only a rendering that can see a cluster has the Secret, so this template asks for its data directly.
_CERTIFICATE_TEMPLATE = """
kind: Secret
metadata: {name: certificate}
data: {{- include "pdserve.newEtcdCertificate" . | nindent 2 }}
"""


class LoopbackEtcd:
    """The pods of the chart's etcd as local processes, each with ports and a data folder of its own."""

    def __init__(self, objects, name, folder, tls_folder):
        spec = objects["StatefulSet", name]["spec"]
        self.container = container_of(spec["template"])
        self.pods = [f"{name}-{i}" for i in range(spec["replicas"])]
        self.ports = {(pod, port): free_port() for pod in self.pods for port in (CLIENT_PORT, PEER_PORT)}
        self.hosts = {f"{pod}.{spec['serviceName']}.default.svc": pod for pod in self.pods}
        if "clusterIP" not in objects["Service", name]["spec"]:
            self.hosts = {f"{name}.default.svc": self.pods[0]}
        self._node_command = container_of(node_pod(objects))["command"]
        self._folder = folder
        self._tls_folder = tls_folder
        self._children = []

    def start(self):
        """Returns once every pod passes its readiness probe."""
        program, *flags = self.container["command"]
        for pod in self.pods:
            self._children.append(start_child([BIN / program, *(self._local(flag, pod) for flag in flags)], env={}))
        wait_until(lambda: all(map(self._is_ready, self.pods)), START_TIMEOUT_S, "etcd")

    def kill_and_wipe(self):
        while self._children:
            child = self._children.pop()
            child.kill()
            child.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def ask_as_a_node(self, *arguments):
        """Runs etcdctl with the endpoints and the files that nodes are given."""
        given = dict(flag.split("=", 1) for flag in self._node_command if flag.startswith("--etcd"))
        names = {
            "endpoints": "--etcd",
            "cacert": "--etcd-ca-file",
            "cert": "--etcd-cert-file",
            "key": "--etcd-key-file",
        }
        flags = [f"--{name}={self._local(given[flag])}" for name, flag in names.items()]
        return subprocess.check_output(
            [BIN / "etcdctl", *flags, "--command-timeout=30s", *arguments], env={}, text=True
        )

    def _is_ready(self, pod):
        program, *arguments = self.container["readinessProbe"]["exec"]["command"]
        variables = {each["name"]: self._local(each["value"], pod) for each in self.container["env"] if "value" in each}
        return subprocess.run([BIN / program, *arguments], env=variables).returncode == 0

    def _local(self, text, pod=""):
        owners = {**self.hosts, "0.0.0.0": pod, "127.0.0.1": pod}
        text = text.replace("$(POD_NAME)", pod)
        text = text.replace("/var/lib/etcd", str(self._folder / pod))
        text = text.replace(TLS_MOUNT, str(self._tls_folder))
        return re.sub(
            r"([\w.-]+):(23\d\d)\b", lambda found: f"127.0.0.1:{self.ports[owners[found[1]], found[2]]}", text
        )


@pytest.fixture(scope="module")
def tls_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    chart = shutil.copytree(CHART, folder / "chart")
    (chart / "templates" / "certificate.yaml").write_text(_CERTIFICATE_TEMPLATE)
    for name, text in render(chart=chart)["Secret", "certificate"]["data"].items():
        (folder / name).write_bytes(base64.b64decode(text))
    return folder


@pytest.fixture(
    params=[("cpu", "llm-pdserve-etcd"), pytest.param(("rdma", "llm-pdserve-etcd3"), marks=pytest.mark.slow)],
    ids=["one", "three"],
)
def etcd(request, tmp_path, tls_folder):
    example, name = request.param
    etcd = LoopbackEtcd(render(*EXAMPLES[example]), name, tmp_path / "data", tls_folder)
    yield etcd
    etcd.kill_and_wipe()


def tls_context(tls_folder, *certificate):
    context = ssl.create_default_context(cafile=tls_folder / "ca.crt")
    if certificate:
        context.load_cert_chain(*certificate)
    return context


def answers(port, context):
    """Whether a client gets etcd's version, which both of its ports serve. With no context, it speaks plain HTTP."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    if context:
        connection = http.client.HTTPSConnection("127.0.0.1", port, timeout=30, context=context)
    with closing(connection):
        try:
            connection.request("GET", "/version")
            return b"etcdserver" in connection.getresponse().read()
        except (ssl.SSLError, ConnectionError, http.client.HTTPException):
            return False


def test_etcd_answers_only_the_generated_certificate_also_after_it_restarts_empty(etcd, tls_folder, tmp_path):
    foreign = make_certificates(tmp_path / "foreign")
    clients = {
        "no TLS": None,
        "no certificate": tls_context(tls_folder),
        "another authority": tls_context(tls_folder, foreign.cert_file, foreign.key_file),
        "generated": tls_context(tls_folder, tls_folder / "tls.crt", tls_folder / "tls.key"),
    }
    listeners = {flag.partition("=")[0] for flag in etcd.container["command"] if flag.startswith("--listen-")}
    assert listeners == {"--listen-client-urls", "--listen-peer-urls"}
    for _ in range(2):
        etcd.start()
        for port in etcd.ports.values():
            assert [name for name, context in clients.items() if answers(port, context)] == ["generated"]
        assert etcd.ask_as_a_node("get", "key") == ""
        assert etcd.ask_as_a_node("put", "key", "value") == "OK\n"
        assert len(etcd.ask_as_a_node("member", "list").splitlines()) == len(etcd.pods)
        etcd.kill_and_wipe()


@pytest.mark.parametrize("pod", [router_pod, node_pod])
@pytest.mark.parametrize(("given", "secret"), [("", "llm-pdserve-etcd-tls"), ("mine", "mine")])
def test_members_and_etcd_mount_one_certificate(pod, given, secret):
    objects = render(f"--set=etcd.tls.existingSecret={given}")
    for template in (pod(objects), objects["StatefulSet", "llm-pdserve-etcd"]["spec"]["template"]):
        (mount,) = (each for each in container_of(template)["volumeMounts"] if each["mountPath"] == TLS_MOUNT)
        assert {"name": mount["name"], "secret": {"secretName": secret}} in template["spec"]["volumes"]


def test_an_external_etcd_is_given_no_certificate_of_the_chart():
    pod = node_pod(render("--set=etcd.external.endpoints={a:2379}"))
    assert [flag for flag in container_of(pod)["command"] if flag.startswith("--etcd")] == ["--etcd=a:2379"]
    assert not [volume for volume in pod["spec"]["volumes"] if "secret" in volume]
