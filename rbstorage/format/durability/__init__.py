"""The records by which a store outlives a kill or a power cut."""
