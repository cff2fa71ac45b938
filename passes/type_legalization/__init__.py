"""Type legalization: replaces tensors that accelerators do not support, such as 16-bit floats and scalars."""
