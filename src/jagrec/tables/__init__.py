"""What a table is: its config, its weights and their initial values, and its optimizer."""
