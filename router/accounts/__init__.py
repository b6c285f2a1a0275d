"""What belongs to an API key: its limits, and its stored responses."""
