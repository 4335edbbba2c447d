"""From a model and the shapes of a batch to an executable, by way of the compile cache."""
