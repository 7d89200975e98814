"""Runs a sweep: preflight checks, scheduling of rows, and hyperparameter tuning."""
