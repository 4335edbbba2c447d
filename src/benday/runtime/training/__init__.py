"""What a trainer is made of: its step, its state and its exports."""
