"""Bring extensions from any source into one existing environment, prebuilt or compiled."""
