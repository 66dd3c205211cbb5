"""Masks, ACRs and domain factors."""
