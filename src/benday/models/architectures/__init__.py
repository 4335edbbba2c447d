"""One file for each architecture. Every subclass of `Architecture` here is found by its `model_types`."""
