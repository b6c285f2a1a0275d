"""Structural tags, in each field that takes one, as the grammar that a node gets."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from tests.router.text.families import family_model, tokens_of
from tests.router.text.tiny_tokenizers import EOS, VOCAB_SIZE

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
NUMBER = {"type": "json_schema", "json_schema": {"type": "integer"}}
CALL = {"begin": "<tool_call>\nf:", "content": NUMBER, "end": "\n</tool_call>"}
OLDER_FORM = {
    "structures": [{"begin": f"<f={name}>", "schema": {"const": name}, "end": "</f>"} for name in "ab"],
    "triggers": ["<f="],
}


def call(argument):
    return f"<tool_call>\nf:{argument}\n</tool_call>"


def triggered(**options):
    return {"type": "triggered_tags", "triggers": ["<tool_call>"], "tags": [CALL], **options}


@pytest.fixture
def accepted(http, cluster, served):
    async def accepted(fields, texts, markers="added"):
        served.model = model = family_model("plain", markers)
        response = await http.post(CHAT, json={"messages": HI, **fields})
        assert response.status == 200, await response.text()
        vocabulary = LLTokenizer(model.tokenizer.to_str(), n_vocab=VOCAB_SIZE, eos_token=EOS, slices=[])
        start = LLMatcher(vocabulary, cluster.last_request.rules.grammar, log_level=0)
        assert not start.is_error(), start.get_error()
        matchers = {text: start.deep_copy() for text in texts}
        return [
            text
            for text, matcher in matchers.items()
            if matcher.consume_tokens(tokens_of(model, text)) and matcher.is_accepting()
        ]

    return accepted


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "structural_tag", **OLDER_FORM}},
        {"structured_outputs": {"structural_tag": json.dumps({"type": "structural_tag", **OLDER_FORM})}},
        {"structural_tag": json.dumps(OLDER_FORM)},
    ],
)
async def test_text_is_free_until_a_trigger(accepted, fields):
    valid = ["", "a <b> c", 'x<f=a>"a"</f> y <f=b>"b"</f>']
    assert await accepted(fields, [*valid, '<f=a>"b"</f>', "x<f=c>", '<f=a>"a"']) == valid


THOUGHT = {"type": "tag", "begin": "<think>", "content": {"type": "any_text"}, "end": "\n</think>"}
WORDS = [{"type": "const_string", "value": "no"}, {"type": "regex", "pattern": "y+"}]


@pytest.mark.parametrize(
    ("tag_format", "valid", "invalid"),
    [
        (triggered(), ["a", f"a{call(1)}b{call(2)}"], [call("x"), f"{call(1)}<tool_call>"]),
        (triggered(at_least_one=True), [call(1) + "b" + call(2)], ["a", "a" + call(1)]),
        (triggered(stop_after_first=True), ["a", "a" + call(1)], [call(1) + "b"]),
        (triggered(excludes=["no"]), ["a" + call(1)], ["a no", "no" + call(1)]),
        (
            {"type": "sequence", "elements": [THOUGHT, {"type": "or", "elements": WORDS}]},
            ["<think>a\nb\n</think>no", "<think>\n</think>yy"],
            ["<think>a\n</think>maybe", "no"],
        ),
        (
            {"type": "tags_with_separator", "tags": [CALL], "separator": ",", "at_least_one": True},
            [f"{call(1)},{call(2)}"],
            ["", call(1) + call(2)],
        ),
        ({"type": "grammar", "grammar": 'root ::= "a" "b"+'}, ["abb"], ["a"]),
    ],
)
@pytest.mark.parametrize("markers", ["added", "text"])
async def test_each_format_is_enforced(accepted, tag_format, valid, invalid, markers):
    fields = {"response_format": {"type": "structural_tag", "format": tag_format}}
    assert await accepted(fields, valid + invalid, markers) == valid


@pytest.mark.parametrize(
    ("tag", "cause"),
    [
        ({"format": {"type": "poem"}}, "poem"),
        ({**OLDER_FORM, "triggers": ["<g"]}, "exactly one trigger"),
        ({"format": {"type": "sequence", "elements": [{"type": "any_text"}, NUMBER]}}, "must end the answer"),
        ({"format": {"type": "or", "elements": [NUMBER] * 4096}}, "4096"),
        ({"format": {"type": "grammar", "grammar": f"start: <[{VOCAB_SIZE}]>"}}, "vocabulary"),
    ],
)
async def test_a_bad_structural_tag_is_a_400(http, tag, cause):
    response = await http.post(CHAT, json={"messages": HI, "response_format": {"type": "structural_tag", **tag}})
    error = (await response.json())["error"]
    assert (response.status, error["param"]) == (400, "response_format")
    assert cause in error["message"]


async def test_a_small_tag_cannot_ask_for_a_huge_grammar(http, served):
    served.model = family_model("plain", "added")
    content = {"type": "or", "elements": [{"type": "const_string", "value": "a"}] * 100}
    tag = {"format": {"type": "tag", "begin": "a", "content": content, "end": ["b" * 1000] * 64}}
    response = await http.post(CHAT, json={"messages": HI, "structural_tag": json.dumps(tag)})
    assert response.status == 400
    assert "its grammar is over the limit" in await response.text()
