"""Reading and writing models, split directories and arrays."""
