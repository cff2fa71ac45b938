"""Changes to the model interface that options request, applied before any pass."""
