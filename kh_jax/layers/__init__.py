"""The layers that models are built from. They do not depend on gin, files or the command line."""
