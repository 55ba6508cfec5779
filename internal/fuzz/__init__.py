"""What must hold of our own parsers for any bytes. The tests and `make fuzz` both use these."""
