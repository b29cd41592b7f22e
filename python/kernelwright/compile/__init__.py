"""The compiler launcher, and the plans that call it."""
