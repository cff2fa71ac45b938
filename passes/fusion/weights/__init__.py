"""The rules of the `fold-weights` pass, which fold a node into adjacent weights."""
