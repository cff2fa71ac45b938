"""Rules that fuse the decomposition of an operator into that operator, or fold a node into weights."""
