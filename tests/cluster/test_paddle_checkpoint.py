"""A folder as FastDeploy's users have it, with Paddle's layout and no tokenizer.json, serves a chat."""

import json

import pytest
from sentencepiece import SentencePieceProcessor

from tests.common.test_sentencepiece import train
from tests.reference.checkpoints import VOCAB, write_tiny, write_tiny_paddle
from tests.support.client import post
from tests.support.cluster import TINY_FLAGS, up
from tests.support.oracle import Oracle


@pytest.mark.slow
def test_a_paddle_folder_answers_as_its_twin_in_the_usual_layout_does(tmp_path):
    model = write_tiny_paddle(tmp_path / "paddle", "ernie4_5_moe")
    (model / "tokenizer.json").unlink()
    pieces = SentencePieceProcessor(str(train(model, vocab_size=VOCAB, byte_fallback=False)))
    template = "{{ cls_token }}{% for message in messages %}User: {{ message.content }}{% endfor %}"
    (model / "tokenizer_config.json").write_text(json.dumps({"chat_template": template, "cls_token": "<s>"}))
    chat = {"messages": [{"role": "user", "content": "decode 2 strings"}], "return_token_ids": True}
    with up(tmp_path, model, *TINY_FLAGS, command="serve") as router:
        body = chat | {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
        answer = json.load(post(router.url, body, "/v1/chat/completions").getresponse())
    prompt, tokens = [pieces.bos_id(), *pieces.encode("User: decode 2 strings")], answer["choices"][0]["token_ids"]
    assert answer["prompt_token_ids"] == prompt and len(tokens) == 12
    assert Oracle(write_tiny(tmp_path / "usual", "ernie4_5_moe")).agrees(prompt, tokens)
