"""Turns the `Rules` of each sequence, with its tokens, into the edit of its next logits."""
