"""The routes that generate no text: the model list, tokenizing, probes and the API's own documentation."""
