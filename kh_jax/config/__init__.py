"""An experiment's settings, and their conversion to and from gin."""
