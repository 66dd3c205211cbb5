"""Masks from raw transitions, for mechanisms of any shape. It adds no noise, and no follower imports it."""
