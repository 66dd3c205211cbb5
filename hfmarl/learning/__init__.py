"""Networks, returns and losses."""
