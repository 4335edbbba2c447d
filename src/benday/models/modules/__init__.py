"""Models that are a tree of `benday.nn` modules: pretrained ones, and those that users write."""
