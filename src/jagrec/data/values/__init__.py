"""The values of a column, as text, Arrow data or Python objects, and what they mean."""
