import pytest

from pdserve.common.settings import RouterSettings
from pdserve.router.http.exposure import describe_exposure


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        ("127.0.0.1", "127.0.0.1:8123, which only this machine can reach"),
        ("localhost", "127.0.0.1:8123, which only this machine can reach"),
        ("0.0.0.0", "0.0.0.0:8123, which is every address of this machine"),
        ("0", "0.0.0.0:8123, which is every address of this machine"),
        ("::", "[::]:8123, which is every address of this machine"),
        ("192.0.2.1", "192.0.2.1:8123, which other machines may reach"),
    ],
)
def test_it_names_the_address_that_is_bound(host, expected):
    assert expected in describe_exposure("http://127.0.0.1:8123", RouterSettings(host=host, port=0))


@pytest.mark.parametrize("guard", [{}, {"api_key": "sk-secret"}, {"api_keys_file": "keys.yaml"}])
def test_it_says_whether_a_key_guards_the_router(guard):
    description = describe_exposure("http://127.0.0.1:8000", RouterSettings(**guard))
    assert ("No API key guards it" in description) == (not guard)
    assert "sk-secret" not in description
