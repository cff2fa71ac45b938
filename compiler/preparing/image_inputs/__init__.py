"""Image inputs: their pixel formats, preprocessing nodes, and how image files are fitted to them."""
