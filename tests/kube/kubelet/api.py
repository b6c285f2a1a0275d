"""The API server's objects as plain JSON, and local copies that follow them."""

import json
import ssl
import threading

import httpx2


class Api:
    def __init__(self, plane):
        self._http = httpx2.Client(
            base_url=plane.url,
            headers={"Authorization": f"Bearer {plane.token}"},
            verify=ssl.create_default_context(cafile=plane.ca_file),
            timeout=60,
            trust_env=False,
        )
        self.errors = []
        self._closed = threading.Event()

    def get(self, path):
        """None if there is no such object."""
        response = self._http.get(path)
        return None if response.status_code == 404 else _checked(response)

    def create(self, path, body):
        return _checked(self._http.post(path, json=body))

    def report(self, path, uid, status):
        """An object that is gone, or was replaced by another of its name, is left alone."""
        body = json.dumps({"metadata": {"uid": uid}, "status": status})
        headers = {"Content-Type": "application/strategic-merge-patch+json"}
        response = self._http.patch(f"{path}/status", content=body, headers=headers)
        if response.is_error and (self.get(path) or {}).get("metadata", {}).get("uid") == uid:
            _checked(response)

    def remove(self, path, uid):
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}}
        response = self._http.request("DELETE", path, json=options)
        if response.status_code not in (404, 409):
            _checked(response)

    def watch(self, path, version):
        with self._http.stream("GET", path, params={"watch": 1, "resourceVersion": version}, timeout=None) as response:
            yield from map(json.loads, response.iter_lines())

    def in_background(self, function, *arguments):
        """Keeps what the function raises in `errors`, so that a fault here is not mistaken for the product's."""

        def run():
            try:
                function(*arguments)
            except Exception as error:
                if not self._closed.is_set():
                    self.errors.append(error)
                    raise

        threading.Thread(target=run, daemon=True).start()

    def pause(self, seconds):
        """False once closed, so that it can be a loop's condition."""
        return not self._closed.wait(seconds)

    def close(self):
        self._closed.set()


class Mirror:
    """Every object of a kind. `on_change(object, deleted)` sees each change, in order."""

    def __init__(self, api, path, on_change=lambda *_: None):
        self._api, self._path, self._on_change = api, path, on_change
        self._objects = {}
        listed = api.get(path)
        for found in listed["items"]:
            self._take(found, deleted=False)
        api.in_background(self._follow, listed["metadata"]["resourceVersion"])

    def all(self):
        return list(self._objects.values())

    def _follow(self, version):
        while self._api.pause(0):
            for event in self._api.watch(self._path, version):
                assert event["type"] != "ERROR", event
                version = event["object"]["metadata"]["resourceVersion"]
                self._take(event["object"], deleted=event["type"] == "DELETED")

    def _take(self, found, deleted):
        if deleted:
            del self._objects[found["metadata"]["uid"]]
        else:
            self._objects[found["metadata"]["uid"]] = found
        self._on_change(found, deleted)


def path_of(namespace, plural, name):
    return f"/api/v1/namespaces/{namespace}/{plural}/{name}"


def _checked(response):
    assert response.is_success, f"{response.request.method} {response.url.path}: {response.text}"
    return response.json()
