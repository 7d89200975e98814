"""Apart from the package's own file, which imports from the top floors."""

__version__ = "0.1.0"
