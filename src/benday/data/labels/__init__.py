"""From the cells that name classes, flags and tags to numbers."""
