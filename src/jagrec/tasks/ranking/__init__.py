"""Ranking: predict a label for each row, from its numbers and ids."""
