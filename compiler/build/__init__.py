"""Takes a compiled model through the vendor's toolchain: its config, the build, the cache and the evaluation."""
