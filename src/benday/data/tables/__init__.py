"""Tables of text cells: their columns, the numbers in them, and writing them out."""
