"""Text in and out: the tokenizer, chat templates, grammars, detokenizing, and parsers of tool calls and reasoning."""
