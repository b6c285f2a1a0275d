"""Anthropic's Messages API, as another way to write a chat request and to lay out its answer."""
