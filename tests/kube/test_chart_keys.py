"""The chart opens no router to the outside without a key by mistake, and passes on no blank secret."""

import pytest
import yaml

from tests.kube.rendering import container_of, node_pod, refusal, render, router_pod

WAYS_OUT = ["ingress.enabled=true", "router.service.type=LoadBalancer", "router.service.type=NodePort"]
FROM_A_SECRET = {"secretKeyRef": {"name": "mine", "key": "token"}}


@pytest.fixture
def values_flag(tmp_path):
    def write(values):
        file = tmp_path / "values.yaml"
        file.write_text(yaml.safe_dump(values))
        return f"--values={file}"

    return write


@pytest.mark.parametrize("way_out", WAYS_OUT)
def test_an_exposed_router_needs_a_key_or_the_word_that_none_is_meant(way_out):
    complaint = refusal(f"--set={way_out}")
    assert way_out.removesuffix("=true") in complaint
    assert "secrets.apiKey.enabled=true, or router.exposeWithoutKey=true" in complaint
    assert router_pod(render(f"--set={way_out},router.exposeWithoutKey=true")) == router_pod(render())


@pytest.mark.parametrize(
    "values",
    [
        {"secrets": {"apiKey": {"enabled": True}}},
        {"secrets": {"apiKey": {"existingSecret": "mine"}}},
        {"secrets": {"apiKeys": {"existingSecret": "mine"}}},
        {"router": {"extraEnv": [{"name": "PDCTL_API_KEY", "valueFrom": FROM_A_SECRET}]}},
        {"router": {"extraEnv": [{"name": "PDCTL_API_KEYS_FILE", "value": "/vault/keys.yaml"}]}},
        {"router": {"extraArgs": ["--api-keys-file=/vault/keys.yaml"]}},
        {"router": {"extraArgs": ["--api-keys-file", "/vault/keys.yaml"]}},
    ],
)
def test_every_way_to_give_a_key_counts(values, values_flag):
    assert ("Ingress", "llm-pdserve-router") in render(values_flag(values), "--set=ingress.enabled=true")


def test_a_key_from_an_optional_secret_does_not_count(values_flag):
    source = {"secretKeyRef": FROM_A_SECRET["secretKeyRef"] | {"optional": True}}
    values = {"router": {"extraEnv": [{"name": "PDCTL_API_KEY", "valueFrom": source}]}}
    assert "it has no key" in refusal(values_flag(values), "--set=ingress.enabled=true")


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"router": {"extraEnv": [{"name": "PDCTL_API_KEY", "value": ""}]}}, "blank PDCTL_API_KEY"),
        ({"router": {"extraEnv": [{"name": "PDCTL_API_KEY", "value": " \n"}]}}, "blank PDCTL_API_KEY"),
        ({"router": {"extraEnv": [{"name": "PDCTL_ADMIN_TOKEN"}]}}, "blank PDCTL_ADMIN_TOKEN"),
        ({"router": {"extraArgs": ["--api-key="]}}, "router.extraArgs gives a blank --api-key"),
        ({"router": {"extraArgs": ["--api-key", " "]}}, "blank --api-key"),
        ({"router": {"extraArgs": ["--api-key"]}}, "blank --api-key"),
        ({"router": {"extraArgs": ["--api-key", "--max-waiting=8"]}}, "blank --api-key"),
        ({"nodes": {"extraArgs": ["--cluster-token="]}}, "nodes.extraArgs gives a blank --cluster-token"),
        ({"extraPools": {"b": {"mixed": {"replicas": 1}, "nodes": {"extraArgs": ["--cluster-token="]}}}}, "b.nodes"),
        ({"secrets": {"apiKey": {"existingSecret": " "}}}, "/secrets/apiKey/existingSecret"),
    ],
)
def test_a_secret_that_is_given_but_blank_is_refused(values, complaint, values_flag):
    assert complaint in refusal(values_flag(values))


@pytest.mark.parametrize(
    ("pod", "secrets"),
    [(router_pod, {"PDCTL_CLUSTER_TOKEN", "PDCTL_ADMIN_TOKEN", "REDIS_PASSWORD"}), (node_pod, {"PDCTL_CLUSTER_TOKEN"})],
)
def test_a_secret_that_is_not_given_has_no_variable(pod, secrets):
    variables = container_of(pod(render()))["env"]
    assert all(each.get("value") or each.get("valueFrom") for each in variables)
    assert {each["name"] for each in variables if "secretKeyRef" in each.get("valueFrom", {})} == secrets
