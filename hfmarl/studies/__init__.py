"""Work that needs more than one driver or more than one run."""
