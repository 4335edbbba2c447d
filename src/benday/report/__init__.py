"""Plans and loss curves, as users see them."""
