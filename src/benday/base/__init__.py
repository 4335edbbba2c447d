"""What every layer needs: errors, checks of arguments, optional packages, files, sizes and the machine."""
