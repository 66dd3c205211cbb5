"""Settings of a run, and what it leaves on disk."""
