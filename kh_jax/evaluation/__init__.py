"""Scores a saved model on a split."""
