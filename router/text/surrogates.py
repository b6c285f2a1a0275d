"""Mends JSON whose strings were cut in the middle of a character.

JavaScript, Java and C# count a string's length in UTF-16 units. A client that shortens a text can therefore keep half
of an emoji, which JSON writes as a lone surrogate. No tokenizer takes one.
"""

import re

_HIGH = rb"[dD][89abAB][0-9a-fA-F]{2}"
_LOW = rb"[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(rb"\\u(?:%b(?!\\u%b)|%b(?<!\\u%b\\u%b))" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))


def replace_lone_surrogates(json_text: bytearray) -> None:
    """Replaces the escape of each lone surrogate with that of U+FFFD, in place."""
    # An escaped backslash begins no escape. Its stand-in has the same length, so that positions stay the same.
    searched = json_text.replace(b"\\\\", b"__")
    for match in _LONE_SURROGATE.finditer(searched):
        json_text[match.start() : match.end()] = b"\\ufffd"
