"""The rows: their columns, and the all-or-nothing commit."""
