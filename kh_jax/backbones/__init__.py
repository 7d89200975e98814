"""One module for each family of backbones, and the loading of their files from a folder or the Hub."""
