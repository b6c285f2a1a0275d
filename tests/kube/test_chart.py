"""The chart, as Helm renders it and as a real API server takes it. No pod runs here."""

import base64
import json
import re
import tomllib

import pytest
import typer
import yaml
from cryptography import x509

from pdserve.cli.app import make_app
from tests.kube.rendering import CHART, EXAMPLES, helm_offline, node_pod, refusal, render, router_pod
from tests.support.cluster import ROOT
from tests.support.kubernetes import CommandError, ControlPlane

# The options that no example uses.
OPTIONS = (
    "--set=revision=main,servedModelName=chat,image.pullSecrets={pull},redis.enabled=true,secrets.apiKey.enabled=true",
    "--set=ingress.enabled=true,ingress.host=llm.example,ingress.tlsSecret=site,ingress.className=edge",
    "--set=rdma.enabled=true,rdma.ipcLock=false,rdma.advertiseInterface=net1,rdma.gidIndex=0",
    "--set=grpcTls.existingSecret=grpc,grpcTls.serverName=nodes,router.tls.existingSecret=https",
    "--set=modelCache.existingClaim=cache,monitoring.dashboard.enabled=true,nodes.runtimeClassName=nvidia",
    "--set=extraVolumes[0].name=models,extraVolumes[0].persistentVolumeClaim.claimName=models",
    "--set=extraVolumeMounts[0].name=models,extraVolumeMounts[0].mountPath=/models",
    "--set=slo.ttftMs=1000,slo.itlMs=30,slo.minDecode=1,autoscale.enabled=true,autoscale.min=2,router.workers=2",
    "--set=router.extraArgs={--max-waiting=8},nodes.extraArgs={--max-model-len=64}",
    "--set=nodes.extraEnv[0].name=PDCTL_DTYPE,nodes.extraEnv[0].value=float16,router.podLabels.team=a",
    "--set=networkPolicy.routerFrom[0].ipBlock.cidr=10.0.0.0/8,networkPolicy.metricsFrom[0].ipBlock.cidr=10.0.0.0/8",
    "--set=networkPolicy.routerEgress[0].ports[0].port=443,router.media.allowedDomains={minio:9000,*}",
)
EXTERNAL = (
    "--set=etcd.external.endpoints={a:2379,b:2379},etcd.external.user=me,etcd.external.password.existingSecret=etcd",
    "--set=etcd.external.tls.existingSecret=etcd-tls,etcd.external.tls.clientCertificate=true",
    "--set=secrets.adminToken.existingSecret=mine,secrets.adminToken.key=admin",
    "--set=secrets.clusterToken.existingSecret=mine,secrets.apiKey.existingSecret=mine",
    "--set=secrets.hubToken.existingSecret=hub,router.preStopSeconds=0",
    "--set=secrets.apiKeys.existingSecret=keys,redis.externalUrl.existingSecret=redis",
)
AUTOSCALE = "slo.ttftMs=1000,slo.itlMs=30,autoscale.enabled=true"
VARIANTS = {"defaults": (), **EXAMPLES, "options": OPTIONS, "external": EXTERNAL}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("plane")) as plane:
        runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}}
        plane.kubectl("create", "-f-", input=json.dumps({**runtime, "handler": "nvidia"}))
        yield plane


def pods_of(objects):
    """A Pod for each workload, as its controller would make it."""
    for (kind, name), item in objects.items():
        if kind in ("Deployment", "StatefulSet"):
            template = item["spec"]["template"]
            claims = [claim["metadata"]["name"] for claim in item["spec"].get("volumeClaimTemplates", [])]
            volumes = [{"name": claim, "persistentVolumeClaim": {"claimName": claim}} for claim in claims]
            spec = {**template["spec"], "volumes": template["spec"].get("volumes", []) + volumes}
            yield {"apiVersion": "v1", "kind": "Pod", "metadata": {**template["metadata"], "name": name}, "spec": spec}


def read_secrets(plane, namespace):
    found = json.loads(plane.kubectl("get", "secrets", "-n", namespace, "--field-selector=type=Opaque", "-ojson"))
    return {
        (item["metadata"]["name"], key): base64.b64decode(text)
        for item in found["items"]
        for key, text in item["data"].items()
    }


@pytest.mark.parametrize("variant", VARIANTS)
def test_lint(variant):
    done = helm_offline("lint", "--strict", CHART, *VARIANTS[variant])
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_flag_whose_value_is_json_reaches_the_nodes_whole(tmp_path):
    flags = ["--kv-cache-dtype=fp8", '--speculative-config={"method": "ngram", "num_speculative_tokens": 4}']
    (values := tmp_path / "values.yaml").write_text(yaml.safe_dump({"nodes": {"extraArgs": flags}}))
    assert node_pod(render(f"--values={values}"))["spec"]["containers"][0]["command"][-2:] == flags


def test_the_chart_has_the_version_of_the_package():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert chart["version"] == chart["appVersion"] == version


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_api_server_takes_it_and_its_pods_are_restricted(plane, variant):
    def create(objects):
        return plane.kubectl("create", "-n", variant, "--dry-run=server", "-f-", input=yaml.safe_dump_all(objects))

    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": variant, "labels": labels}}
    plane.kubectl("create", "-f-", input=json.dumps(namespace))
    plane.helm("install", "llm", CHART, "-n", variant, *VARIANTS[variant])
    plane.kubectl("wait", "-n", variant, "--for=create", "serviceaccount/default")
    objects = render(*VARIANTS[variant])
    if variant == "rdma":
        with pytest.raises(CommandError, match=r'violates PodSecurity "restricted.*"IPC_LOCK"'):
            create(pods_of(objects))
        objects = render(*VARIANTS[variant], "--set=rdma.ipcLock=false")
    assert create(pods_of(objects)).count("created") == {"external": 2, "two-pools": 5}.get(variant, 4)


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ("prefil.replicas=2", "prefil"),
        ("decode.replica=2", "replica"),
        ("etcd.external.tls.existingsecret=a", "existingsecret"),
        ("nodes.resources.request.cpu=1", "request"),
        ("prefill.replicas=-1", "/prefill/replicas"),
        ("decode.replicas=two", "/decode/replicas"),
        ("redis=null", "missing property 'redis'"),
        ("redis.maxMemory=null", "missing property 'maxMemory'"),
        ("nodesPerPod=0", "/nodesPerPod"),
        ("etcd.replicas=2", "/etcd/replicas"),
        ("transferProtocols={nvlink}", "/transferProtocols"),
        ("prefill.replicas=0,decode.replicas=0", "a cluster needs a node"),
        ("decode.replicas=4,nodesPerPod=4,maxNodes=6", "8 nodes in whole pods of 4, but maxNodes is 6"),
        ("rdma.enabled=true,rdma.devices={a},nodesPerPod=2", "each of a pod's 2 GPUs"),
        ("rdma.enabled=true,rdma.devices={a},tensorParallelSize=4", "each of a pod's 4 GPUs"),
        ("slo.ttftMs=1000", "slo.ttftMs and slo.itlMs go together"),
        ("slo.ttftMs=0,slo.itlMs=30", "/slo/ttftMs"),
        ("slo.itlMs=30ms", "/slo/itlMs"),
        ("autoscale.enabled=true", "needs an SLO"),
        (f"{AUTOSCALE},autoscale.max=65", "autoscale.max is 65, but maxNodes is 64"),
        (f"{AUTOSCALE},autoscale.min=5,autoscale.max=7,nodesPerPod=4", "fills whole pods of 4"),
        ("extraPools.wide.tensorParallelSize=2", "extraPools.wide: prefill.replicas, decode.replicas and mixed"),
        ("extraPools.wide.model=other", "model"),
        ("extraPools.router.mixed.replicas=1", "extraPools.router: a pool's name"),
        ("extraPools.very-wide.mixed.replicas=1", "extraPools.very-wide: a pool's name"),
        ("router.resources.limits.memory=1GB", "the memory limit 1GB is not a quantity"),
        ("etcd.external.endpoints={a:1},etcd.tls.existingSecret=a", "give etcd.external.tls"),
        ("etcd.replicas=3", "etcd.persistence.enabled"),
        ("etcd.external.user=me", "no endpoints"),
        ("etcd.external.endpoints={a:1},etcd.external.user=me", "go together"),
        ("etcd.external.endpoints={a:1},etcd.external.tls.clientCertificate=true", "tls.existingSecret"),
        ("grpcTls.existingSecret=grpc", "grpcTls.serverName"),
        ("modelCache.existingClaim=a,modelCache.persistence.enabled=true", "not both"),
    ],
)
def test_bad_values_are_refused_by_name(values, complaint):
    assert complaint in refusal(f"--set={values}")


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("pod", [router_pod, node_pod])
def test_pdctl_knows_every_flag_and_variable(variant, pod):
    (container,) = pod(render(*VARIANTS[variant]))["spec"]["containers"]
    program, name, *arguments = container["command"]
    command = typer.main.get_command(make_app(name)).commands[name]
    variables = {variable["name"] for variable in container["env"]}

    assert program == "pdctl"
    assert command.make_context(name, list(arguments)).params["cluster_name"] == "default.llm"
    assert {each for each in variables if each.startswith("PDCTL_")} <= {option.envvar for option in command.params}
    assert {"POD_NAME", "PDCTL_CLUSTER_TOKEN", *re.findall(r"\$\((\w+)\)", " ".join(arguments))} <= variables


def test_a_list_of_served_names_reaches_the_nodes():
    arguments = node_pod(render("--set=servedModelName={a,b}"))["spec"]["containers"][0]["command"]
    start = arguments.index("--served-model-name")
    assert arguments[start + 1 : start + 3] == ["a", "b"] and arguments[start + 3].startswith("--")


def test_counts_restart_no_pod_and_a_model_restarts_no_router():
    before = render()
    counts = render("--set=prefill.replicas=4,decode.replicas=8,maxNodes=12")
    model = render("--set=model=other/model,revision=v2,servedModelName=other")

    assert list(pods_of(counts)) == list(pods_of(before))
    assert counts["StatefulSet", "llm-pdserve-nodes"]["metadata"]["annotations"] == {
        "pdserve.io/first-counts": "prefill=4 decode=8 mixed=0",
        "pdserve.io/nodes-per-pod": "1",
        "pdserve.io/max-nodes": "12",
        "pdserve.io/tensor-parallel-size": "1",
    }
    assert router_pod(model) == router_pod(before)
    assert node_pod(model) != node_pod(before)


def test_an_slo_restarts_no_node_and_autoscale_no_pod():
    slo, bounded = render("--set=slo.ttftMs=1000,slo.itlMs=30"), render(f"--set={AUTOSCALE},autoscale.min=2")
    assert {"--slo-ttft-ms=1000", "--slo-itl-ms=30"} <= set(router_pod(slo)["spec"]["containers"][0]["command"])
    assert node_pod(slo) == node_pod(render())
    assert list(pods_of(bounded)) == list(pods_of(slo))
    annotations = bounded["StatefulSet", "llm-pdserve-nodes"]["metadata"]["annotations"]
    assert (annotations["pdserve.io/autoscale-min"], annotations["pdserve.io/autoscale-max"]) == ("2", "64")


def test_a_second_pool_has_its_own_gpus_and_pods_and_takes_the_rest_from_the_first():
    objects = render(*EXAMPLES["two-pools"], "--set=nodesPerPod=2,rdma.enabled=true,extraPools.wide.rdma.enabled=false")
    first, wide = (objects["StatefulSet", f"llm-pdserve-{name}"]["spec"] for name in ("nodes", "wide"))
    (small,), (large,) = (spec["template"]["spec"]["containers"] for spec in (first, wide))
    assert [each["resources"]["limits"] for each in (small, large)] == [{"nvidia.com/gpu": 2}, {"nvidia.com/gpu": 4}]
    assert {"--count=2", "--tensor-parallel-size=2"} <= set(large["command"])
    assert "add" in small["securityContext"]["capabilities"] and "add" not in large["securityContext"]["capabilities"]
    assert wide["template"]["spec"]["tolerations"] == first["template"]["spec"]["tolerations"]
    labels = wide["template"]["metadata"]["labels"].items()
    assert not first["selector"]["matchLabels"].items() <= labels
    assert objects["NetworkPolicy", "llm-pdserve-nodes"]["spec"]["podSelector"]["matchLabels"].items() <= labels
    assert "--statefulset=llm-pdserve-nodes,llm-pdserve-wide" in router_pod(objects)["spec"]["containers"][0]["command"]


def test_routers_are_told_of_redis_and_of_the_keys_file():
    variables = {each["name"]: each for each in router_pod(render(*OPTIONS))["spec"]["containers"][0]["env"]}
    assert variables["PDCTL_REDIS"]["value"] == "redis://:$(REDIS_PASSWORD)@llm-pdserve-redis.default.svc:6379/0"
    assert list(variables).index("REDIS_PASSWORD") < list(variables).index("PDCTL_REDIS")  # or it is not expanded
    (container,) = router_pod(render(*EXTERNAL))["spec"]["containers"]
    assert {"name": "PDCTL_REDIS", "valueFrom": {"secretKeyRef": {"name": "redis", "key": "url"}}} in container["env"]
    assert "--api-keys-file=/etc/pdserve/keys/keys.yaml" in container["command"]
    assert {"name": "keys", "mountPath": "/etc/pdserve/keys", "readOnly": True} in container["volumeMounts"]


def test_routers_fetch_from_the_allowed_domains_and_reach_anything_unless_egress_is_given():
    def policy_of(objects):
        return next(
            item["spec"] for (kind, name), item in objects.items() if kind == "NetworkPolicy" and "router" in name
        )

    assert policy_of(render())["policyTypes"] == ["Ingress"]
    objects = render("--set=networkPolicy.routerEgress[0].ports[0].port=443,router.media.allowedDomains={minio:9000,*}")
    assert "--allowed-media-domains=minio:9000,*" in router_pod(objects)["spec"]["containers"][0]["command"]
    own_pods, given = policy_of(objects)["egress"]
    assert len(own_pods["to"]) == 3 and given == {"ports": [{"port": 443}]}


def test_a_pod_gets_a_gpu_for_each_node_and_its_rdma_devices():
    pod = node_pod(render(*EXAMPLES["rdma"]))
    (container,) = pod["spec"]["containers"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 4, "rdma/hca_shared": 1}
    assert pod["metadata"]["annotations"] == {"k8s.v1.cni.cncf.io/networks": "roce"}
    assert not container["securityContext"]["readOnlyRootFilesystem"]
    assert {"name": "UCX_IB_GID_INDEX", "value": "0"} in node_pod(render(*OPTIONS))["spec"]["containers"][0]["env"]
    assert "limits" not in node_pod(render(*EXAMPLES["cpu"]))["spec"]["containers"][0]["resources"]


@pytest.mark.parametrize(
    ("variant", "secret", "key", "scheme"),
    [("options", "llm-pdserve-admin-token", "token", "https"), ("external", "mine", "admin", "http")],
)
def test_the_service_leads_pdctl_to_the_token_that_routers_have(variant, secret, key, scheme):
    objects = render(*VARIANTS[variant])
    assert objects["Service", "llm-pdserve-router"]["metadata"]["annotations"] == {
        "pdserve.io/admin-secret": secret,
        "pdserve.io/admin-secret-key": key,
        "pdserve.io/scheme": scheme,
    }
    variable = {"name": "PDCTL_ADMIN_TOKEN", "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}
    assert variable in router_pod(objects)["spec"]["containers"][0]["env"]


def test_the_ingress_leaves_out_the_admin_api_and_metrics():
    (rule,) = render(*OPTIONS)["Ingress", "llm-pdserve-router"]["spec"]["rules"]
    assert {path["path"]: path["pathType"] for path in rule["http"]["paths"]} == {"/v1": "Prefix", "/health": "Exact"}


def test_monitoring_carries_the_files_and_tells_routers_from_nodes():
    objects = render(*(f"--set=monitoring.{each}.enabled=true" for each in ("serviceMonitor", "prometheusRule")))
    jobs = {}
    for name in ("router", "nodes"):
        monitor, service = (objects[kind, f"llm-pdserve-{name}"] for kind in ("ServiceMonitor", "Service"))
        assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
        assert monitor["spec"]["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]
        jobs[name] = service["metadata"]["labels"][monitor["spec"]["jobLabel"]]
    assert jobs == {"router": "pdserve-router", "nodes": "pdserve-node"}
    rules = yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    assert objects["PrometheusRule", "llm-pdserve-alerts"]["spec"] == rules
    dashboard = (CHART / "files/dashboard.json").read_text()
    assert render(*OPTIONS)["ConfigMap", "llm-pdserve-dashboard"]["data"] == {"pdserve.json": dashboard}


def test_long_release_names_fit_a_statefulset_and_stay_apart():
    first, second = ({name for _, name in render(*EXAMPLES["rdma"], release="x" * 52 + end)} for end in "ab")
    assert not first & second
    assert max(map(len, first)) <= 52


@pytest.mark.slow
def test_secrets_and_a_scale_survive_upgrades_rollbacks_and_applying_again(plane):
    release = ("llm", CHART, "-n", "kept", "--set=redis.enabled=true,secrets.apiKey.enabled=true")
    nodes = ("-n", "kept", "statefulset/llm-pdserve-nodes")
    plane.helm("install", *release, "--create-namespace")
    secrets = read_secrets(plane, "kept")
    assert len(set(secrets.values())) == 7
    plane.kubectl("scale", *nodes, "--replicas=5")

    changes = {
        "upgrade": lambda: plane.helm("upgrade", *release, "--set=model=other/model"),
        "rollback": lambda: plane.helm("rollback", "llm", "-n", "kept"),
        "blind": lambda: plane.kubectl("apply", "-f-", input=plane.helm("template", *release)),
        "sighted": lambda: plane.kubectl("apply", "-f-", input=plane.helm("template", *release, "--dry-run=server")),
    }
    for name, change in changes.items():
        change()
        assert read_secrets(plane, "kept") == secrets, name
        assert plane.kubectl("get", *nodes, "-ojsonpath={.spec.replicas}") == "5", name


@pytest.mark.slow
def test_a_rendering_that_can_see_the_cluster_brings_new_secrets(plane):
    plane.kubectl("create", "namespace", "applied")
    plane.kubectl("apply", "-f-", input=plane.helm("template", "llm", CHART, "-n", "applied", "--dry-run=server"))
    secrets = read_secrets(plane, "applied")
    tokens = {(f"llm-pdserve-{name}", "token") for name in ("admin-token", "cluster-token", "redis-password")}
    assert set(secrets) == tokens | {("llm-pdserve-etcd-tls", key) for key in ("ca.crt", "tls.crt", "tls.key")}
    assert all(len(secrets[token]) == 40 for token in tokens)


@pytest.mark.slow
def test_secrets_can_be_created_alone_for_a_tool_that_renders_without_the_cluster(plane):
    def create():
        only = ("--dry-run=server", "--take-ownership", "-s", "templates/secrets.yaml")
        plane.kubectl("apply", "-f-", input=plane.helm("template", "llm", CHART, "-n", "alone", *only))
        return read_secrets(plane, "alone")

    plane.kubectl("create", "namespace", "alone")
    first = create()
    needed = set(re.findall(r"llm-pdserve-[\w-]+-(?:token|password|tls)", json.dumps(list(pods_of(render())))))
    assert {name for name, _ in first} == needed
    assert create() == first


@pytest.mark.slow
def test_the_generated_certificate_names_every_etcd_host_that_members_may_be_given(plane):
    rendered = plane.helm("template", "llm", CHART, "--dry-run=server", "-s", "templates/secrets.yaml")
    (data,) = (item["data"] for item in yaml.safe_load_all(rendered) if "tls.crt" in item["data"])
    certificate = x509.load_pem_x509_certificate(base64.b64decode(data["tls.crt"]))
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    commands = [node_pod(render(*EXAMPLES[example]))["spec"]["containers"][0]["command"] for example in ("cpu", "rdma")]
    assert set(names.get_values_for_type(x509.DNSName)) == set(re.findall(r"https://([\w.-]+):2379", str(commands)))


@pytest.mark.slow
@pytest.mark.parametrize("value", ["secrets.apiKey", "secrets.clusterToken", "redis.password"])
def test_a_blank_secret_of_the_users_own_is_refused(plane, value):
    name = value.lower()
    plane.kubectl("create", "secret", "generic", name, "--from-literal=empty=", "--from-literal=space= \n")
    for key in ("empty", "space"):
        with pytest.raises(CommandError, match=f"{value}: the key {key} of the Secret {name} is blank"):
            plane.helm("install", "blank", CHART, f"--set={value}.existingSecret={name},{value}.key={key}")


@pytest.mark.slow
def test_routers_may_do_what_they_need_and_no_more(plane):
    def allowed(account, namespace):
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectRulesReview"}
        who = f"--as=system:serviceaccount:roles:{account}"
        body = json.dumps({**review, "spec": {"namespace": namespace}})
        answer = json.loads(plane.kubectl("create", who, "--validate=false", "-ojson", "-f-", input=body))
        return {
            (verb, resource, name)
            for rule in answer["status"]["resourceRules"]
            for verb in rule["verbs"]
            for resource in rule["resources"]
            for name in rule.get("resourceNames", ["*"])
        }

    plane.helm("install", "llm", CHART, "-n", "roles", "--create-namespace")
    anyone = allowed("default", "roles")
    assert allowed("llm-pdserve-router", "roles") - anyone == {
        ("get", "statefulsets", "llm-pdserve-nodes"),
        *((verb, "statefulsets/scale", "llm-pdserve-nodes") for verb in ("get", "patch", "update")),
        *(("list", resource, "*") for resource in ("pods", "events", "resourcequotas")),
    }
    assert allowed("llm-pdserve-router", "default") == anyone
    with_token = [pod for pod in pods_of(render(*OPTIONS)) if pod["spec"].get("automountServiceAccountToken", True)]
    assert [pod["spec"]["serviceAccountName"] for pod in with_token] == ["llm-pdserve-router"]
