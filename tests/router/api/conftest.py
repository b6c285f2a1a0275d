"""A server for each test, with the official client and a plain one."""

from types import SimpleNamespace

import aiohttp
import openai
import pytest

from pdserve.router.api.app import create_app
from pdserve.router.api.sending.pacing import Pacing
from tests.router.api.scripted import ScriptedCluster, serving
from tests.router.text.tiny_tokenizers import EOS, load_tiny_model


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return load_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def cluster():
    cluster = ScriptedCluster([[b"Hel", b"lo", [EOS]]])
    yield cluster
    assert all(generation.closed.is_set() for generation in cluster.generations)


@pytest.fixture
def served(tiny_model):
    """A test may put another model in `model`."""
    return SimpleNamespace(model=tiny_model)


@pytest.fixture
def get_model(served):
    async def get_model(name):
        return served.model

    return get_model


@pytest.fixture
def pacing():
    """A test may override it with `parametrize`."""
    return Pacing()


@pytest.fixture
async def url(cluster, get_model, pacing):
    async with serving(create_app(cluster, get_model, pacing=pacing)) as url:
        yield url


@pytest.fixture
async def client(url):
    # With no certificates to load, a client is made in a fraction of the time.
    plain = openai.DefaultAsyncHttpxClient(verify=False, trust_env=False)
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, http_client=plain) as client:
        yield client


@pytest.fixture
async def http(url):
    async with aiohttp.ClientSession(url) as session:
        yield session
