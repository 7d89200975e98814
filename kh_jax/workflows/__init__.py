"""Jobs that combine training, inference and export: `train`, `fit` and `demo`."""
