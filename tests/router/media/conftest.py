import pytest

from tests.support.media_files import load_processor, write_media_model


@pytest.fixture(scope="session")
def processor(tmp_path_factory):
    """Qwen3-VL's, with bounds that leave a size of whole tokens, which are 32 pixels wide, as it is."""
    size = {"size": {"shortest_edge": 1024, "longest_edge": 2**24}}
    return load_processor(write_media_model(tmp_path_factory.mktemp("model"), "qwen3_vl", image=size, video=size))[0]
