"""Real nodes with FP8 KV: a prefill node of two ranks, a decode node of one, and one that keeps FP32."""

import pytest

from tests.engine.test_in_process_formats import FP8_BLOCK_BYTES, FP8_TOLERANCE
from tests.support.backends import CPU
from tests.support.client import wait_until
from tests.support.cluster import pdctl
from tests.support.oracle import Oracle

BLOCKS = 40


@pytest.mark.slow
def test_fp8_nodes_lend_a_byte_for_each_value_and_only_to_their_like(cluster, tiny_model, prompt):
    flags = [f"--num-gpu-blocks-override={BLOCKS}", "--swap-space=0.01"]
    prefiller = cluster.node("prefill", "--kv-cache-dtype=fp8_e4m3", "--tensor-parallel-size=2", *flags)
    decoder, plain = cluster.node("decode", "--kv-cache-dtype=fp8", *flags), cluster.node("prefill", *flags)
    oracle = Oracle(tiny_model, CPU | {"kv_cache_dtype": "fp8"}, FP8_TOLERANCE)
    router = cluster.serve(prefiller, decoder, plain)
    pools = [router.nodes()[node.id]["kv_pool_bytes"] for node in (prefiller, decoder, plain)]
    assert pools == [BLOCKS * FP8_BLOCK_BYTES] * 2 + [BLOCKS * FP8_BLOCK_BYTES * 4]

    def work_for(tokens):
        with router.measuring() as work:
            assert oracle.agrees(tokens, router.ask(tokens, 12).result())
        return [work.get(node.id) for node in (prefiller, decoder, plain)]

    first = prompt(150)
    assert work_for(first) == [(149, 0), (1, 10 * FP8_BLOCK_BYTES), (0, 0)]
    status = pdctl("status", f"--url={router.url}").stdout
    assert f"{plain.id} cannot share KV with the others: kv_dtype float32 against fp8_e4m3 from float32" in status

    prefiller.popen.terminate()
    wait_until(lambda: prefiller.id not in router.nodes())
    for _ in range(3):
        assert work_for(prompt(300))[1:] == [(300, 0), (0, 0)]
    # Those have pushed the first prompt out of the pool, so it comes back from the host tier.
    assert work_for(first)[1:] == [(150 % 16, 0), (0, 0)]
