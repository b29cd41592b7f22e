"""What is asked for, the places that offer it, and fetching it without running it."""
