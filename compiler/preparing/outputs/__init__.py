"""Outputs: where a detector is cut, what each output holds, and its layout."""
