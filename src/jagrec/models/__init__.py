"""Whole recommender models."""
