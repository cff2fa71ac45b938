"""Alternatives for a Conv, or for several Convs and their adjacent nodes. The cost model selects among them."""
