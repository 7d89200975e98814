"""BERT and T5 as Hugging Face stores them: files, shapes and weights."""
