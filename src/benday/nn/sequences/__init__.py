"""What the layers of a text model share: how its tokens are laid out, its KV cache, and rotary positions."""
