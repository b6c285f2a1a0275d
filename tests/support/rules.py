"""For tests of rules and logprobs: a tiny model whose tokens are bytes, and a judge that keeps no state."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from pdserve.common.prompt import Prompt
from pdserve.engine import messages
from pdserve.engine.backends.step_output import apply_edit
from pdserve.engine.logits.matching import Advance
from pdserve.engine.logits.processor import LogitsProcessor
from tests.reference.checkpoints import EOS, VOCAB, write_tiny

THINK, END_THINK = 3, 4
_TEMPLATE = "{# <think></think> #}{% for message in messages %}{{ message.content }}\n{% endfor %}"


def write_byte_model(folder, name="llama", **overrides):
    """A token's id is its byte, but for three control characters."""
    write_tiny(folder, name, **overrides)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) >= 256)
    names = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(VOCAB)]
    names[EOS], names[THINK], names[END_THINK] = "<|end|>", "<think>", "</think>"
    tokenizer = Tokenizer(models.BPE({name: token for token, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.add_tokens([AddedToken("<think>", normalized=False), AddedToken("</think>", normalized=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": _TEMPLATE}))
    return folder


def processor_for(rules, prompt, stops=(EOS,), vocab_size=VOCAB):
    submit = messages.Submit(
        0, messages.Purpose.GENERATE, Prompt(prompt), len(prompt), stop_token_ids=frozenset(stops), rules=rules
    )
    return LogitsProcessor(submit, vocab_size)


def edited(logits, processor, tokens, matchers=None):
    """The grammar is matched from its beginning, as on a node that has just been given the sequence."""
    match = None
    if processor.rules.grammar:
        span = processor.grammar_span(tokens)
        match = matchers.advance(
            matchers.start(processor.rules.grammar), Advance(0, "", tokens[span.start : span.stop])
        )
    edit = processor.edit(tokens, match)
    return apply_edit(logits, edit) if edit else logits
