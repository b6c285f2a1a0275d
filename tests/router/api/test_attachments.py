"""Base64 leaves a body however the body is cut into chunks, and gives the file however a client has escaped it."""

import base64
import json
import random
from urllib.parse import quote

import pytest

from pdserve.router.api.media import attachments as module
from pdserve.router.api.media.attachments import Attachments, Splitter

DATA = random.Random(0).randbytes(9001)
PLAIN = base64.b64encode(DATA).decode()
SPELLINGS = {
    "plain": PLAIN,
    "wrapped": base64.encodebytes(DATA).decode().replace("\n", "\\r\\n"),
    "PHP": PLAIN.replace("/", "\\/"),
    ".NET and Gson": PLAIN.replace("+", "\\u002B").replace("=", "\\u003d"),
    "for URLs": base64.urlsafe_b64encode(DATA).decode().rstrip("="),
    "quoted": quote(PLAIN),
}


def split(body, chunk_bytes):
    attachments = Attachments()
    splitter = Splitter(attachments)
    for start in range(0, len(body), chunk_bytes):
        splitter.feed(body[start : start + chunk_bytes])
    return splitter.text, attachments


@pytest.mark.parametrize("chunk_bytes", [7, 4096, 10**6])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_gives_the_file(spelling, chunk_bytes, monkeypatch):
    monkeypatch.setattr(module, "_PIECE_BYTES", 11)  # So pieces end within escapes.
    payload = SPELLINGS[spelling]
    body = f'{{"url" : "data:image\\/png;base64,{payload}", "source": {{"data":"{payload}"}}}}'.encode()
    text, attachments = split(body, chunk_bytes)
    assert len(text) < 200 and attachments.put_back(text) == body
    fields = json.loads(text)
    for reference in (fields["url"].partition(",")[2], fields["source"]["data"]):
        attachment = attachments.find(reference)
        list(attachment.decode())
        assert attachment.data == DATA
    assert json.loads(attachments.put_back(text))["source"]["data"] == PLAIN


@pytest.mark.parametrize("chunk_bytes", [7, 10**6])
@pytest.mark.parametrize(
    "fields",
    [
        {"text": f"data:image/png;base64,{PLAIN}"},
        {"url": f"https://example.com/{PLAIN}"},
        {"arguments": json.dumps({"url": f"data:image/png;base64,{PLAIN}", "data": PLAIN})},
        {"data": f'{PLAIN}"{PLAIN}'},
        {"data": [1] * 9000},
        {"data": "some words " * 900},
        {"data": "字" * 9000},
    ],
    ids=["text", "url", "JSON in a string", "a quote", "numbers", "a document", "a document without spaces"],
)
def test_other_long_values_stay(fields, chunk_bytes):
    body = json.dumps(fields).encode()
    text, attachments = split(body, chunk_bytes)
    assert text == body and not attachments


def test_only_the_characters_that_a_url_must_escape_are_unquoted():
    attachment = Attachments().find("QU%2b%2FQQ%3D%3d%0A")
    list(attachment.decode())
    assert attachment.data == base64.b64decode("QU+/QQ==")
    with pytest.raises(ValueError):
        list(Attachments().find("%41" * 4).decode())
