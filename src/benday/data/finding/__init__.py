"""From what a user gives as data to the files or rows that it stands for."""
