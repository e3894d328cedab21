"""Prepare new data for a model that goes on learning."""
