"""The `kh-jax` command line. Each command's module parses its flags, calls the library and prints."""
