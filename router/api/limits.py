"""The limits on one request, all set above real use.

docs/reference/api.md states them, together with those in `pdserve.common.sampling`.
"""

# The JSON body. The parser holds the GIL, and containers and strings cost it far more than their two bytes.
MAX_BODY_BYTES = 8 * 2**20  # The base64 of images and videos does not count, if the model takes them.
MAX_MEDIA_BODY_BYTES = 192 * 2**20  # With that base64. The largest video fits.
MAX_NESTING = 64
MAX_CONTAINERS = 2**16  # Arrays and objects.
MAX_STRINGS = 2**18
MAX_VALUES = 1_100_000  # This leaves room for the token ids of a context of 2**20 tokens.

# Prompts and choices.
MAX_TOKENIZED = 2**20  # The tokens from one call of /tokenize. The tokenizer needs about 400 bytes for each.
MAX_PROMPTS = 256
MAX_CHOICES = 1024  # Prompts times n.
MAX_CHOICE_TOKENS = 2**21  # Prompt tokens times n, because every choice has its own copy of its prompt.
MAX_ANSWER_TOKENS = 2**23  # The sum of all choices' token limits.

# Every choice also has its own copy of the rules. This limits the number of choices times the size of their rules. A
# biased or allowed token, a token of a bad word and `GRAMMAR_PIECE_CHARS` characters of grammar each count as one.
MAX_CHOICE_RULES = 2**19
GRAMMAR_PIECE_CHARS = 256

# Logprobs. Each limit is on the number of positions times the logprobs at each position.
MAX_PROMPT_LOGPROBS = 2**20  # The positions are the prompt tokens times n.
MAX_UNSTREAMED_LOGPROBS = 2**23  # The positions are the choices' token limits. All are kept until the answer ends.

# What a chat template is given. It turns a whole value into text, or splits a text at a tag, in one call that holds
# the GIL.
MAX_MESSAGES = 8192
MAX_TOOLS = 512
MAX_TOOL_NAME_CHARS = 256
MAX_TEMPLATE_VALUES = 2**16
MAX_TEMPLATE_KWARGS_BYTES = 2**20
MAX_ANSWER_TAGS = 2**16

# Single fields.
MAX_STOP_STRINGS = 64
MAX_STOP_STRING_CHARS = 1024
MAX_STOP_TOKEN_IDS = 256
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARS = 256
MAX_SALT_CHARS = 1024
