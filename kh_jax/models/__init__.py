"""The models, which share one interface. They do not depend on gin, files or the command line."""
