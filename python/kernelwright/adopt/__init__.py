"""Help for someone who starts out: files for a project, and a look at a machine."""
