"""What is about the hardware: precision, sharding, compiling, and joining a cluster."""
