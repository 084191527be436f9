"""Gets the programs that the demo and the tests need."""
