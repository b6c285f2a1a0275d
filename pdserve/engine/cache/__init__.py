"""The KV cache: which sequence holds which blocks, and how blocks move."""
