"""Loop nests for cores with caches, the C compiler, and in `native/` the C that is not generated."""
