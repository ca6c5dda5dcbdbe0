"""Space for a live store: what it may take, where new planes go, and whether it will fit."""
