"""The one decoder, and how a checkpoint's config and weights map onto it."""
