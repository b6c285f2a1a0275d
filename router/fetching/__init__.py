"""Gets the bytes behind a request's URLs, and keeps clients from reaching what only the router can reach."""
