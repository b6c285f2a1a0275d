"""`pdctl run-batch`: sends a file of requests in OpenAI's batch format, and keeps each answer as it comes."""
