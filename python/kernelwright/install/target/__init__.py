"""The user's own environment: what it has, and changing it all at once."""
