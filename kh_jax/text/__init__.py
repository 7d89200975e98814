"""Tokenizers, and tools for plain text: words, sentences, numbers, names, languages and detokenisation."""
