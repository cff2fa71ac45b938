"""The vendor's compiler, `hb_mapper`: its config file, running it, and its log."""
