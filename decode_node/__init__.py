"""The decode role: admits sequences, borrows their KV and streams tokens. Internal."""
