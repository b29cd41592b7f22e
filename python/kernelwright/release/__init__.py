"""From a tag to files that can be published: the lock, the release and the index."""
