import pytest

from pdserve.cli.client.address import router_url
from pdserve.cli.client.admin import _local_token
from pdserve.common.errors import UserError
from pdserve.common.runtime.local_token import LocalRouter

ONE, TWO = LocalRouter("http://127.0.0.1:1", ""), LocalRouter("http://127.0.0.1:2", "")


def test_a_url_is_the_one_given_or_that_of_the_only_router():
    assert router_url("host:9/v1/", [ONE, TWO]) == "http://host:9"
    assert router_url(None, [TWO]) == TWO.url
    assert router_url(None, []) == "http://127.0.0.1:8000"
    with pytest.raises(UserError, match=f"choose one with --url: {ONE.url}, {TWO.url}"):
        router_url(None, [ONE, TWO])


@pytest.mark.parametrize("url", ["ftp://x", "http://", "x:0", "x:port", "x:99999", "[::1", "a..b", "me:secret@x"])
def test_a_bad_url_is_refused_and_its_password_is_not_shown(url):
    with pytest.raises(UserError, match="--url") as refusal:
        router_url(url, [])
    assert "secret" not in str(refusal.value)


def test_the_token_goes_to_the_ipv4_address_only_of_a_router_that_listens_there():
    assert _local_token("http://localhost:1", [LocalRouter("http://[::1]:1", "t", is_dual_stack=True)]) == "t"
    assert _local_token("http://localhost:1", [LocalRouter("http://[::1]:1", "t")]) == ""
