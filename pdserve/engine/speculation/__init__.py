"""Drafters, which guess a sequence's next tokens so that one step can check several. Pure, like the policy."""
