"""The layers of `torch.nn`, with the same arguments, initial distributions and parameter names."""
