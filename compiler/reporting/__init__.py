"""The compilation report: its data, and its JSON, HTML and terminal output."""
