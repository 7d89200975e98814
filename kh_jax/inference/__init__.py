"""Loads a trained model, and turns raw articles into headlines and keyphrases."""
