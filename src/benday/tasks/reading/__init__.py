"""From a user's file to a dataset for a model, with a module for each kind of file."""
