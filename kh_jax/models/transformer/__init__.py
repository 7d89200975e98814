"""The Transformer models: the headline generator, the keyphrase tagger and the entailment classifiers."""
