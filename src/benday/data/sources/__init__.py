"""The kinds of file that hold a table. Each file here has one subclass of `TableFormat`."""
