"""Bounds on one request, set above real use. docs/api.md states them."""

MAX_BODY_BYTES = 8 * 2**20
MAX_PROMPTS = 256
MAX_CHOICES = 1024  # prompts times n
MAX_CHOICE_TOKENS = 2**21  # prompt tokens times n, since every choice has its own copy
MAX_MESSAGES = 8192
MAX_STOP_STRINGS = 64
MAX_STOP_STRING_CHARS = 1024
MAX_STOP_TOKEN_IDS = 256
MAX_TEMPERATURE = 100.0
MAX_TOP_K = 2**31 - 1
