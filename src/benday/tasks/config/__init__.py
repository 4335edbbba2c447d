"""A task's config and a model's processors: where they are read from, and how they are written into every format."""
