"""Builds and checks the grammars of structured output and of forced tool calls."""
