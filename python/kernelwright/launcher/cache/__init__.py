"""The compile cache: where results are kept, how to tell that one still holds, and its upkeep."""
