"""When members may share the cluster token through etcd. No test here connects to the endpoints that it names."""

import pytest

from pdserve.common.errors import UserError
from pdserve.common.registry.embedded import EMBEDDED_USER, embedded_registry
from pdserve.common.registry.etcd import EtcdStore
from pdserve.common.registry.membership import Membership
from pdserve.common.settings import ClusterSettings
from tests.support.certificates import make_certificates

LOGIN = {"etcd_user": "user", "etcd_password": "password"}


@pytest.mark.parametrize(
    ("etcd", "more"),
    [
        ("etcd.invalid", {}),
        ("etcd.invalid", LOGIN),
        ("https://etcd.invalid", {}),
        ("127.0.0.1:2379,192.0.2.1:2379", {}),
        ("https://a.invalid,http://b.invalid", LOGIN),
        ("127.0.0.1.invalid", {}),
        ("localhost.invalid", {}),
    ],
)
async def test_a_member_needs_a_token_where_others_could_read_a_shared_one(etcd, more):
    with pytest.raises(UserError, match="--cluster-token"):
        Membership.connect(ClusterSettings(etcd=etcd, **more))
    await Membership.connect(ClusterSettings(etcd=etcd, cluster_token="given", **more)).close()


async def test_a_member_needs_none_on_loopback_or_over_tls_with_an_identity(tmp_path):
    files = make_certificates(tmp_path)
    for settings in (
        ClusterSettings(etcd="127.0.0.1:2379,http://localhost,[::1]:2379,127.0.0.2"),
        ClusterSettings(etcd="https://etcd.invalid", **LOGIN),
        ClusterSettings(etcd="etcd.invalid", etcd_ca_file=files.ca_file, **LOGIN),
        ClusterSettings(etcd="etcd.invalid", etcd_cert_file=files.cert_file, etcd_key_file=files.key_file),
    ):
        await Membership.connect(settings).close()
    with pytest.raises(UserError, match="--cluster-token"):
        Membership.connect(ClusterSettings(etcd="etcd.invalid", etcd_ca_file=files.ca_file))


async def test_a_stored_token_is_used_unless_it_is_blank():
    async with embedded_registry("password") as endpoint:
        store = EtcdStore(endpoint, user=EMBEDDED_USER, password="password")
        await store.put("/pdserve/test/token", b'{"token":"stored","version":1}')
        assert await Membership(store, "test").first_contact(None) == "stored"
        await store.put("/pdserve/test/token", b'{"token":"","version":1}')
        with pytest.raises(UserError, match="/pdserve/test/token"):
            await Membership(store, "test").first_contact(None)
        await store.close()
