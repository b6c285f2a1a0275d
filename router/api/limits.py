"""Bounds on one request, above real use. docs/reference/api.md states them, with those of `pdserve.common.sampling`."""

MAX_BODY_BYTES = 8 * 2**20
MAX_NESTING = 64
# The parser holds the GIL, and these cost far more than their two bytes.
MAX_CONTAINERS = 2**16  # arrays and objects
MAX_STRINGS = 2**18
MAX_VALUES = 1_100_000  # room for the token ids of a context of 2**20
MAX_TOKENIZED = 2**20  # tokens from /tokenize; the tokenizer needs some 400 bytes for each
MAX_PROMPTS = 256
MAX_CHOICES = 1024  # prompts times n
MAX_CHOICE_TOKENS = 2**21  # prompt tokens times n, since every choice has its own copy
MAX_CHOICE_RULES = 2**19  # choices times their biased tokens, tokens of bad words and pieces of grammar, likewise
GRAMMAR_PIECE_CHARS = 256
MAX_PROMPT_SCORES = 2**20  # prompt tokens times n times the tokens scored at each
MAX_ANSWER_TOKENS = 2**23  # the token limits of all choices together
MAX_UNSTREAMED_SCORES = 2**23  # likewise for the answers' token limits, since all are held until the last is made
MAX_MESSAGES = 8192
MAX_TOOLS = 512
MAX_NAME_CHARS = 256  # of a tool
MAX_STOP_STRINGS = 64
MAX_STOP_STRING_CHARS = 1024
MAX_STOP_TOKEN_IDS = 256
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARS = 256
MAX_SALT_CHARS = 1024
