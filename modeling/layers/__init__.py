"""The parts that a backbone layer is built from."""
