"""How a task gives a model the head that it needs, whichever kind of model that is."""
