"""Converts sampling parameters, rules and logprobs to and from their protobuf messages."""

from functools import lru_cache

from pdserve.common.sampling import NO_RULES, Logprobs, Reasoning, Rules, Sampling
from pdserve.common.wire import node_pb2 as pb

# The largest rules take milliseconds to convert, and all choices of a request have the same rules.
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
    message = pb.Rules(
        biased_tokens=[token for token, _ in rules.logit_bias],
        biases=[bias for _, bias in rules.logit_bias],
        repetition_penalty=rules.repetition_penalty,
        presence_penalty=rules.presence_penalty,
        frequency_penalty=rules.frequency_penalty,
        min_tokens=rules.min_tokens,
        bad_words=[pb.Word(tokens=word) for word in rules.bad_words],
        grammar=rules.grammar,
        allowed_tokens=rules.allowed_tokens,
    )
    if reasoning := rules.reasoning:
        message.reasoning.CopyFrom(
            pb.Reasoning(start=reasoning.start, end=reasoning.end, max_tokens=reasoning.max_tokens)
        )
    return message.SerializeToString()


def read_sampling(start: pb.Start) -> Sampling:
    return Sampling(
        temperature=start.temperature,
        top_k=start.top_k,
        top_p=start.top_p,
        seed=start.seed,
        min_p=start.min_p,
        logprobs=start.logprobs if start.HasField("logprobs") else None,
    )


@lru_cache(_RECENT_RULES)
def read_rules(data: bytes) -> Rules:
    rules = pb.Rules.FromString(data)
    return Rules(
        logit_bias=tuple(zip(rules.biased_tokens, rules.biases, strict=False)),
        repetition_penalty=rules.repetition_penalty,
        presence_penalty=rules.presence_penalty,
        frequency_penalty=rules.frequency_penalty,
        min_tokens=rules.min_tokens,
        bad_words=tuple(tuple(word.tokens) for word in rules.bad_words),
        grammar=rules.grammar,
        reasoning=_read_reasoning(rules.reasoning) if rules.HasField("reasoning") else None,
        allowed_tokens=tuple(rules.allowed_tokens[:]),
    )


def _read_reasoning(reasoning: pb.Reasoning) -> Reasoning:
    return Reasoning(
        end=tuple(reasoning.end),
        start=tuple(reasoning.start),
        max_tokens=reasoning.max_tokens if reasoning.HasField("max_tokens") else None,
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


def read_logprobs(message: pb.Logprobs) -> Logprobs:
    # The garbage collector stops visiting a tuple of numbers, unlike a list.
    return Logprobs(
        logprob=message.logprob,
        rank=message.rank,
        top_tokens=tuple(message.top_tokens[:]),
        top_logprobs=tuple(message.top_logprobs[:]),
    )
