"""One file for each family of backbones, and the reading of their files from a folder or the Hub."""
