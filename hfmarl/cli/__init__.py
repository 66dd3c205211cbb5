"""The hfmarl command."""
