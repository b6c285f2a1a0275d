"""A prefill/decode disaggregated LLM serving cluster. Importing this package loads nothing heavy."""
