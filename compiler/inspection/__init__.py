"""Library calls that inspect a model and its compilation without writing files."""
