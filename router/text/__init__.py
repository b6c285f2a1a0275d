"""Text in and out: chat templates, tokenizing, grammars, detokenizing, stop strings and output formats."""
