"""Training: objectives, the train step, the training loop, checkpoints, and the files of a run."""
