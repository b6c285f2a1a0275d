"""Chats with images for a tiny multimodal model, and the tokens and items that an oracle needs to judge them."""

import base64

import jinja2
from tokenizers import Tokenizer

from pdserve.common.hub.download import ModelFiles
from pdserve.router.media.processor import MediaProcessor
from tests.support.client import Answer


class PicturedAnswer(Answer):
    route = "/v1/chat/completions"

    def _prompt_fields(self):
        return {}


class Chats:
    def __init__(self, folder):
        files = ModelFiles(folder, "")
        self._tokenizer = Tokenizer.from_str(files.read_tokenizer())
        self._processor = MediaProcessor.load(files, self._tokenizer)
        self._template = jinja2.Template(files.read_json("tokenizer_config.json")["chat_template"])

    def ask(self, url, parts, max_tokens, sampling=None):
        """Each part is a text, or the bytes of an image file. The answer's `media` are its spans with their pixels."""
        messages = [{"role": "user", "content": [_write_part(part) for part in parts]}]
        text = self._template.render(messages=messages, add_generation_prompt=True)
        files = [("image", part) for part in parts if isinstance(part, bytes)]
        tokens, media = self._processor.process(self._tokenizer.encode(text).ids, files)
        answer = PicturedAnswer(url, list(tokens), max_tokens, sampling, messages=messages)
        answer.media = media
        return answer


def _write_part(part):
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(part).decode()}"}}
