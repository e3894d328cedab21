"""What each column is: declared, or inferred from all of its cells."""
