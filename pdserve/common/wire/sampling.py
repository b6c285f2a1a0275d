"""Sampling, rules and logprobs, to and from their form on the wire."""

from functools import lru_cache

from pdserve.common.sampling import NO_RULES, Logprobs, Reasoning, Rules, Sampling
from pdserve.common.wire import node_pb2 as pb

# The largest rules take milliseconds to convert, and all choices of a request have the same.
_RECENT_RULES = 8


def write_sampling(start: pb.Start, sampling: Sampling, rules: Rules) -> None:
    start.temperature = sampling.temperature
    start.top_k = sampling.top_k
    start.top_p = sampling.top_p
    start.seed = sampling.seed
    start.min_p = sampling.min_p
    if sampling.logprobs is not None:
        start.logprobs = sampling.logprobs
    if rules is not NO_RULES and rules != NO_RULES:
        start.rules.ParseFromString(_encode_rules(rules))


@lru_cache(_RECENT_RULES)
def _encode_rules(rules: Rules) -> bytes:
    sent = pb.Rules(
        biased_tokens=[token for token, _ in rules.logit_bias],
        biases=[bias for _, bias in rules.logit_bias],
        repetition_penalty=rules.repetition_penalty,
        presence_penalty=rules.presence_penalty,
        frequency_penalty=rules.frequency_penalty,
        min_tokens=rules.min_tokens,
        bad_words=[pb.Word(tokens=word) for word in rules.bad_words],
        grammar=rules.grammar,
    )
    if reasoning := rules.reasoning:
        sent.reasoning.CopyFrom(pb.Reasoning(start=reasoning.start, end=reasoning.end, max_tokens=reasoning.max_tokens))
    return sent.SerializeToString()


def read_sampling(start: pb.Start) -> Sampling:
    logprobs = start.logprobs if start.HasField("logprobs") else None
    return Sampling(start.temperature, start.top_k, start.top_p, start.seed, start.min_p, logprobs)


@lru_cache(_RECENT_RULES)
def read_rules(data: bytes) -> Rules:
    rules = pb.Rules.FromString(data)
    reasoning = rules.reasoning
    budget = reasoning.max_tokens if reasoning.HasField("max_tokens") else None
    return Rules(
        tuple(zip(rules.biased_tokens, rules.biases, strict=False)),
        rules.repetition_penalty,
        rules.presence_penalty,
        rules.frequency_penalty,
        rules.min_tokens,
        tuple(tuple(word.tokens) for word in rules.bad_words),
        rules.grammar,
        Reasoning(tuple(reasoning.end), tuple(reasoning.start), budget) if rules.HasField("reasoning") else None,
    )


def write_logprobs(progress: pb.Progress, attempt: int, position: int, logprobs: Logprobs) -> None:
    progress.logprobs.add(
        attempt=attempt,
        position=position,
        logprob=logprobs.logprob,
        rank=logprobs.rank,
        top_tokens=logprobs.top_tokens,
        top_logprobs=logprobs.top_logprobs,
    )


def read_logprobs(sent: pb.Logprobs) -> Logprobs:
    # The garbage collector stops visiting a tuple of numbers, unlike a list.
    return Logprobs(sent.logprob, sent.rank, tuple(sent.top_tokens[:]), tuple(sent.top_logprobs[:]))
