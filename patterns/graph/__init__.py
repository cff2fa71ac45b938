"""Reading and editing the graph: views, the builder and the editor."""
