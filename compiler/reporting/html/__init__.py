"""Renders the report and notebook displays as HTML and SVG, without scripts."""
