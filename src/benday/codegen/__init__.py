"""The C back end: a printer for the loop IR, and in `native/` the C that is not generated."""
