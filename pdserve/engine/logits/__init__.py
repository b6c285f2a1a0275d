"""Logits processors, which turn a sequence's `Rules` and its tokens so far into an edit of its next logits."""
