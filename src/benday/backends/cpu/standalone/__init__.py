"""Prints executables as a C library that needs no Python and no runtime of ours."""
