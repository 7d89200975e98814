"""Launchers that start a job on this machine, Slurm, Cloud TPU or GKE, and restart it after failures."""
