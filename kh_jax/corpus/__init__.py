"""Turns records into a stored corpus with train, validation and test splits.

`prepare.py` builds a corpus, and `store.py` reads one.
"""
