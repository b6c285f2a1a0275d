"""The prefill role: computes prompts and lends their KV. Internal."""
