"""A store that no longer changes, mapped for reading as a live one is."""
