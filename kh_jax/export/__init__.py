"""Writes a trained model for inference, in kh_jax's format or in that of transformers."""
