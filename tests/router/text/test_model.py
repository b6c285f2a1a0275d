"""Loading a model's text files."""

import pytest

from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles, find_model
from pdserve.common.settings import ModelSettings
from pdserve.router.text.model import ServedModel, check_settings
from pdserve.router.text.parsers import ernie, hermes, llama3, think
from tests.router.text.families import TEMPLATES, family_model
from tests.router.text.tiny_tokenizers import (
    BOS,
    EOS,
    VOCAB_SIZE,
    byte_level_tokenizer,
    load_tiny_model,
    sentencepiece_tokenizer,
)


def test_the_vocabulary_is_the_engines_and_the_hash_is_the_files(tmp_path):
    model = load_tiny_model(tmp_path)
    assert model.vocab_size == VOCAB_SIZE > model.tokenizer.get_vocab_size()
    assert model.tokenizer_hash == ModelFiles(tmp_path, "").tokenizer_hash()


def test_eos_ids_come_from_both_configs_and_the_tokenizer(tmp_path):
    files = {
        "config.json": {"vocab_size": VOCAB_SIZE, "eos_token_id": 1},
        "generation_config.json": {"eos_token_id": [2, 3, VOCAB_SIZE]},
        "tokenizer_config.json": {"eos_token": {"content": "</s>"}},
    }
    assert load_tiny_model(tmp_path, files=files).eos_token_ids == {1, 2, 3, EOS}


def test_stored_truncation_and_padding_are_ignored(tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=3)
    model = load_tiny_model(tmp_path, tokenizer)
    assert model.encode(["a", "abcdef"], add_special_tokens=True) == [[BOS, *b"a"], [BOS, *b"abcdef"]]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"tokenizer.json": None}, "tokenizer.json is missing"),
        ({"tokenizer.json": "{"}, "cannot load the tokenizer"),
        ({"tokenizer.json": {"model": 3}}, "cannot load the tokenizer"),
        ({"config.json": {}}, "vocab_size"),
        ({"chat_template.jinja": "{% for %}"}, "does not compile"),
        ({"chat_template.jinja": "{{ x | no_such_filter }}"}, "no_such_filter"),
        ({"chat_template.jinja": "{% break %}"}, "does not compile"),
        ({"tokenizer_config.json": {"chat_template": 3}}, "chat_template"),
    ],
)
def test_a_bad_file_is_reported_with_its_cause(tmp_path, files, cause):
    with pytest.raises(UserError, match=cause):
        load_tiny_model(tmp_path, files=files)


NAMED = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "named"}]


@pytest.mark.parametrize(
    ("files", "rendered"),
    [
        ({"tokenizer_config.json": {"chat_template": "string"}}, "string"),
        ({"tokenizer_config.json": {"chat_template": NAMED}}, "named"),
        ({"chat_template.json": {"chat_template": "json"}}, "json"),
        ({"chat_template.json": {"chat_template": "json"}, "chat_template.jinja": "jinja"}, "jinja"),
        ({"special_tokens_map.json": {"cls_token": "<c>"}, "chat_template.jinja": "{{ cls_token }}"}, "<c>"),
    ],
)
def test_the_template_is_found_wherever_models_keep_it(tmp_path, files, rendered):
    assert load_tiny_model(tmp_path, files=files).chat_template.render([], add_generation_prompt=True) == rendered


def test_smollm2_gives_the_ids_that_transformers_gives():
    model = ServedModel.load(find_model("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False), "smol")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Héllo 🌍"}]
    text = model.chat_template.render(messages, add_generation_prompt=True)
    # From `apply_chat_template` of transformers 5.27.
    expected = [
        1,
        9690,
        198,
        6077,
        5453,
        30,
        2,
        198,
        1,
        4093,
        198,
        56,
        2756,
        31394,
        15107,
        230,
        231,
        2,
        198,
        1,
        520,
        9531,
        198,
    ]
    assert model.controls.encode(text) == expected
    assert (model.vocab_size, model.eos_token_ids) == (49152, {2})


@pytest.mark.parametrize(
    ("family", "tools", "reasoning"),
    [
        ("qwen", hermes.TOOLS, think.REASONING),
        ("llama", llama3.TOOLS, None),
        ("ernie", ernie.TOOLS, ernie.REASONING),
        ("unknown", None, None),
        ("plain", hermes.TOOLS, None),
    ],
)
def test_formats_are_chosen_from_the_template(family, tools, reasoning):
    assert (family_model(family).tool_format, family_model(family).reasoning_format) == (tools, reasoning)


@pytest.mark.parametrize(
    ("names", "formats"),
    [
        (("llama3_json", "deepseek_r1"), (llama3.TOOLS, think.REASONING)),
        (("ernie-x1", "ernie45"), (ernie.TOOLS, ernie.REASONING)),
        (("none", "none"), (None, None)),
    ],
)
def test_a_flag_overrides_the_templates_formats(tmp_path, names, formats):
    model = load_tiny_model(
        tmp_path, chat_template=TEMPLATES["qwen"], tool_call_parser=names[0], reasoning_parser=names[1]
    )
    assert (model.tool_format, model.reasoning_format) == formats


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tool_call_parser": "jamba"}, "--tool-call-parser must be one of .*hermes.* not 'jamba'"),
        ({"reasoning_parser": "hermes"}, "--reasoning-parser must be one of .*qwen3"),
        ({"chat_template": "missing.jinja"}, "cannot read the chat template missing.jinja"),
        ({"chat_template": "{% for %}"}, "does not compile"),
    ],
)
def test_a_bad_setting_is_refused_before_any_model_is_read(settings, cause):
    with pytest.raises(UserError, match=cause):
        check_settings(ModelSettings(**settings))


def test_a_given_template_may_be_text_or_a_file_from_windows(tmp_path):
    (tmp_path / "own.jinja").write_bytes("\ufeff{{ bos_token }}\r\né".encode())
    for given in ("{{ bos_token }}\né", str(tmp_path / "own.jinja")):
        model = load_tiny_model(tmp_path, chat_template=given)
        assert model.controls.unmark(model.chat_template.render([], add_generation_prompt=True)) == "<s>\né"


def test_a_template_for_tools_is_kept_apart(tmp_path):
    model = load_tiny_model(tmp_path, files={"tokenizer_config.json": {"chat_template": NAMED}})
    assert (model.chat_template.source, model.tool_template.source) == ("named", "tools")


def test_a_bad_sampling_default_is_named_and_can_be_left_unused(tmp_path):
    files = {"generation_config.json": {"top_p": 7}}
    with pytest.raises(UserError, match=r"top_p.*--generation-config none"):
        load_tiny_model(tmp_path, files=files)
    assert load_tiny_model(tmp_path, files=files, generation_config="vllm").defaults.top_p == 1


@pytest.mark.parametrize("make", [byte_level_tokenizer, sentencepiece_tokenizer])
def test_the_bytes_of_single_tokens_join_to_the_text(tmp_path, make):
    model = load_tiny_model(tmp_path, make())
    (tokens,) = model.encode(["a Hello é中\ufffd<mark>"], add_special_tokens=False)
    assert b"".join(map(model.spelling.utf8, tokens)).decode().lstrip() == "a Hello é中\ufffd<mark>"
    assert [model.spelling.text(token) for token in (0xE4, 32, VOCAB_SIZE - 1)] == ["bytes:\\xe4", " ", ""]
