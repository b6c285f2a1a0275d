"""Reports of benchmark runs, as text, JSON and HTML."""
