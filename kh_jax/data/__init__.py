"""From a corpus to a batch: features, the token cache, and the order of examples."""
