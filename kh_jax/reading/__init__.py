"""Reads a user's files into clean records.

Start at `sources.py`. `locations` lists the files, `streams` decompresses and decodes them, and `formats`
picks a reader. The reader yields a raw `Row` for each article, and `cells` cleans that into a `Record`.
"""
