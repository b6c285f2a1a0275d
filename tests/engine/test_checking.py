"""A step that checks drafts gives, at each of their positions, what a plain step gives there."""

import numpy as np
import pytest

from pdserve.common.sampling import Sampling
from pdserve.engine.backends.sampling import scores
from pdserve.engine.backends.step_output import ADJUSTMENT, LogitsEdit, apply_edit, logprobs_of
from pdserve.engine.step import ScheduledSequence
from tests.engine.test_backends import assert_close, interleaved_tables, item
from tests.reference.checkpoints import VOCAB, reference_prompt, write_tiny
from tests.support.backends import CUDA, EVERYWHERE, fill_with_nan, open_backend

NGRAM = '{"method": "ngram", "num_speculative_tokens": 4}'
PROMPT = reference_prompt(VOCAB)


def forcing(token):
    return LogitsEdit(np.array([(token, 1000, 1, 0)], ADJUSTMENT))


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize("name", ["llama", "glm4_moe"])
def test_the_logits_at_drafts_match_transformers(tmp_path, name, where):
    backend = open_backend(write_tiny(tmp_path, name), where, max_num_seqs=4, speculative_config=NGRAM)
    fill_with_nan(backend.pool, range(64))
    blocks = interleaved_tables(4, num_blocks=64)
    backend.logits([item(PROMPT, 0, end, blocks[n], sampling=None) for n, end in enumerate([99, 147, 15])])
    # The step has more samples than --max-num-seqs, and a draft in the next block. It then runs beside a chunk too.
    step = [item(PROMPT, 99, 100, blocks[0]), item(PROMPT, 147, 150, blocks[1], drafts=2)]
    step.append(item(PROMPT, 15, 17, blocks[2], drafts=1))
    assert_close(backend.logits(step), name, backend, [3, 4, 5, 6, 1, 2])
    assert_close(backend.logits([*step, item(PROMPT, 0, 100, blocks[3])]), name, backend, [3, 4, 5, 6, 1, 2, 3])


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize("chunk_tokens", [0, 100])
def test_each_draft_s_position_has_its_own_noise_edit_and_logprobs(tiny_model, where, chunk_tokens):
    backend = open_backend(tiny_model, where, speculative_config=NGRAM)
    sampling = Sampling(1.5, seed=7, logprobs=2)
    tokens = PROMPT[:30]
    backend.logits([item(tokens, 0, 29, [1, 2], sampling=None)])
    penalty = LogitsEdit(np.array([(token, 0, 1, 30) for token in range(0, VOCAB, 2)], ADJUSTMENT))
    edits = {2: penalty, 4: forcing(8)}
    chunks = [item(PROMPT, 0, chunk_tokens, list(range(8, 16)))] if chunk_tokens else []
    for number in range(1, 6):  # Each pass makes one more draft right.
        drafted = item([*tokens, 0, 0, 0, 0], 29, 34, [1, 2, 3], sampling=sampling, drafts=4)
        step = [ScheduledSequence(1, 0, [5], [0], Sampling()), drafted, *chunks]
        logits = backend.logits(step)[number]
        backend.forward(step)
        output = backend.sample(edits).result()
        token = output.tokens[number]
        found = output.logprobs[number]
        scored = scores(apply_edit(logits, edits[number]) if number in edits else logits, sampling, len(tokens))
        assert scored.max() - scored[token] < 1e-3
        assert output.tokens[1:number] == tokens[30:]
        expected = logprobs_of(logits, token, 2)
        assert found.logprob == pytest.approx(expected.logprob, abs=1e-3)
        assert found.top_tokens == expected.top_tokens
        tokens.append(token)
    assert tokens[31] % 2 == 1
    assert tokens[33] == 8
    assert set(output.logprobs) == {1, 2, 3, 4, 5}


@pytest.mark.gpu
@pytest.mark.parametrize("eager", [False, True])
def test_only_the_token_before_the_drafts_is_fed(tiny_model, eager):
    backend = open_backend(tiny_model, CUDA, enforce_eager=eager, speculative_config=NGRAM)
    (sample,) = backend.launch([item(PROMPT, 0, 20, [0, 1])]).result().tokens
    fed = backend.logits([ScheduledSequence(0, 20, [0, 11, 12], [0, 1], Sampling(), feed=0, drafts=2)])
    assert np.array_equal(
        fed, backend.logits([ScheduledSequence(0, 20, [sample, 11, 12], [0, 1], Sampling(), drafts=2)])
    )


@pytest.mark.gpu
def test_drafts_replay_one_graph_however_long_the_context(tiny_model, monkeypatch):
    import torch

    replayed = []
    replay = torch.cuda.CUDAGraph.replay

    def note_and_replay(graph):
        replayed.append(graph)
        replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", note_and_replay)
    backend = open_backend(tiny_model, CUDA, max_num_seqs=1, num_gpu_blocks_override=256, speculative_config=NGRAM)
    backend.pool.write(list(range(256)), memoryview(bytes(256 * backend.pool.block_bytes)))
    backend.launch([ScheduledSequence(0, 4091, [1, 2, 3, 4, 5], list(range(256)), Sampling(), drafts=4)]).result()
    assert len(replayed) == 1
