"""What a node makes of a router's orders, and how it batches its answers."""

import math

import pytest

from pdserve.common.prompt import Prompt
from pdserve.common.sampling import NO_RULES, Logprobs, Reasoning, Rules, Sampling
from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire.prompt import write_prompt
from pdserve.common.wire.sampling import read_logprobs, write_sampling
from pdserve.decode_node.outbox import Outbox
from pdserve.decode_node.submit import problem_with, read_start

VOCAB = 5000


def order_for(sampling=None, rules=NO_RULES, **fields):
    start = pb.Start(
        **{"prompt": write_prompt(Prompt([1, 2], b"salt")), "prompt_len": 2, "max_len": 9, "stop_token_ids": [3]}
        | fields
    )
    write_sampling(start, sampling or Sampling(), rules)
    return read_start(pb.Start.FromString(start.SerializeToString()))


@pytest.mark.parametrize("count", [None, 0, 5])
def test_an_order_arrives_as_it_was_sent(count):
    sampling = Sampling(0.7, 3, 0.9, 2**64 - 1, 0.1, count)
    rules = Rules(((4, -0.1),), 1.1, 0.2, -0.3, 4, ((5,), (6, 7)), "grammar", Reasoning((8, 9), (7,), count), (4, 6))
    request = order_for(sampling, rules, prompt_logprobs=count)
    assert (request.sampling, request.rules, request.prompt_logprobs) == (sampling, rules, count)
    assert request.prompt == Prompt([1, 2], b"salt")
    assert problem_with(request, VOCAB) is None
    assert order_for(rules=Rules()).rules is None


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("prompt_len", {"prompt_len": 3}),
        ("stop_token_ids", {"stop_token_ids": [VOCAB]}),
        ("prompt_logprobs", {"prompt_logprobs": 21}),
        ("itl_target_s", {"itl_target_s": math.nan}),
        ("itl_target_s", {"itl_target_s": 1e308}),
        ("due_in_s", {"due_in_s": math.nan}),
        ("loan_s", {"loan_s": -1}),
        ("overrun_s", {"overrun_s": math.nan}),
        ("logprobs", {"sampling": Sampling(logprobs=21)}),
        ("temperature", {"sampling": Sampling(1e39)}),
        ("top_p", {"sampling": Sampling(top_p=math.nan)}),
        ("min_p", {"sampling": Sampling(min_p=1.01)}),
        ("logit_bias", {"rules": Rules(logit_bias=((VOCAB, 1.0),))}),
        ("logit_bias", {"rules": Rules(logit_bias=((1, math.nan),))}),
        ("logit_bias", {"rules": Rules(logit_bias=tuple((token, 1.0) for token in range(4097)))}),
        ("repetition_penalty", {"rules": Rules(repetition_penalty=0)}),
        ("presence_penalty", {"rules": Rules(presence_penalty=-math.inf)}),
        ("frequency_penalty", {"rules": Rules(frequency_penalty=math.nan)}),
        ("bad_words", {"rules": Rules(bad_words=((1,), ()))}),
        ("bad_words", {"rules": Rules(bad_words=((1, VOCAB),))}),
        ("bad_words", {"rules": Rules(bad_words=((1,) * 8193,))}),
        ("allowed_token_ids", {"rules": Rules(allowed_tokens=(1, VOCAB))}),
        ("allowed_token_ids", {"rules": Rules(allowed_tokens=(1,) * (2**18 + 1))}),
        ("the grammar's size", {"rules": Rules(grammar="é" * 600_000)}),
        ("a grammar needs", {"rules": Rules(grammar="x"), "stop_token_ids": []}),
        ("the end of reasoning", {"rules": Rules(reasoning=Reasoning(()))}),
        ("the end of reasoning", {"rules": Rules(reasoning=Reasoning((VOCAB,)))}),
        ("the start of reasoning", {"rules": Rules(reasoning=Reasoning((1,), (VOCAB,)))}),
    ],
)
def test_what_is_out_of_range_is_named(name, fields):
    assert problem_with(order_for(**fields), VOCAB).startswith(name)


def test_each_message_has_the_planned_time_of_its_first_token_s_step():
    outbox = Outbox()
    outbox.add_token(1, 5, 7, planned_s=0.25)
    outbox.add_token(1, 6, 7, planned_s=0.5)
    assert outbox.take().planned_s == 0.25
    outbox.add_token(1, 7, 7, planned_s=0.125)
    assert outbox.take().planned_s == 0.125


def test_a_long_prompts_logprobs_go_in_small_messages_and_before_its_first_token():
    outbox, logprobs = Outbox(), Logprobs(-0.5, 2, tuple(range(150_000, 150_020)), (-0.25,) * 20)
    for position in range(1, 5001):
        outbox.add_logprobs(1, position, logprobs)
    outbox.add_token(1, 5000, 7)
    messages = list(iter(outbox.take, None))
    assert max(message.ByteSize() for message in messages) < 64 << 10
    received = [(each.position, read_logprobs(each)) for message in messages for each in message.logprobs]
    assert received == [(position, logprobs) for position in range(1, 5001)]
    assert messages[-1].tokens == [7]
