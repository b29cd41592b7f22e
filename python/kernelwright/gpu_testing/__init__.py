"""Run a project's tests against each of its wheels, on a real GPU or without one."""
