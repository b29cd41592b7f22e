"""From a tag to files that can be published: the lock, the release, the index and the workflow."""
