"""What kube-proxy does: a connection to a ClusterIP goes to one of the Service's ready endpoints."""

import contextlib
import random
import socket
import threading

from tests.kube.kubelet.api import Mirror
from tests.support.network import ip


class Services:
    def __init__(self, api):
        self._api = api
        self._listening = set()
        self._slices = Mirror(api, "/apis/discovery.k8s.io/v1/endpointslices")
        self._services = Mirror(api, "/api/v1/services", self._listen)

    def addresses(self, namespace, name, hostname=None):
        """What the name of a Service resolves to, or that of one of its Pods."""
        for service in self._services.all():
            if (service["metadata"]["namespace"], service["metadata"]["name"]) == (namespace, name):
                if service["spec"]["clusterIP"] != "None" and not hostname:
                    return [service["spec"]["clusterIP"]]
                ready = (endpoint for endpoint, _ in self._ready_endpoints(service))
                return [found["addresses"][0] for found in ready if hostname in (None, found.get("hostname"))]
        return []

    def _ready_endpoints(self, service):
        for part in self._slices.all():
            if any(owner["uid"] == service["metadata"]["uid"] for owner in part["metadata"].get("ownerReferences", [])):
                ports = {port.get("name", ""): port["port"] for port in part.get("ports") or []}
                yield from ((found, ports) for found in part.get("endpoints") or [] if found["conditions"]["ready"])

    def _listen(self, service, deleted):
        address = service["spec"]["clusterIP"]
        if deleted or address == "None":
            return
        ip("address", "replace", f"{address}/32", "dev", "lo")
        for port in service["spec"]["ports"]:
            if (address, port["port"]) not in self._listening:
                self._listening.add((address, port["port"]))
                self._api.in_background(self._accept, socket.create_server((address, port["port"])))

    def _accept(self, listener):
        while True:
            client, _ = listener.accept()
            self._api.in_background(self._forward, client)

    def _backends(self, address, number):
        return [
            (endpoint["addresses"][0], ports[port.get("name", "")])
            for service in self._services.all()
            for port in service["spec"].get("ports", [])
            if (service["spec"]["clusterIP"], port["port"]) == (address, number)
            for endpoint, ports in self._ready_endpoints(service)
        ]

    def _forward(self, client):
        # Like kube-proxy, it tries no second endpoint: one that is listed as ready has to answer.
        with client, contextlib.suppress(OSError):
            if backends := self._backends(*client.getsockname()):
                with socket.create_connection(random.choice(backends)) as backend:
                    back = threading.Thread(target=_copy, args=(backend, client), daemon=True)
                    back.start()
                    _copy(client, backend)
                    back.join()


def _copy(source, sink):
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(65536):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
