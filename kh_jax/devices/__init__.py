"""Code about the hardware: precision, sharding, compilation, and coordination between hosts."""
