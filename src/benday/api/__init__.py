"""The public classes that train and run a model, and those for users' own patterns and ops."""
