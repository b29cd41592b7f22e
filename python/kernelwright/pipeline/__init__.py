"""From a project's matrix to verified wheels in dist/."""
