"""The scratch directory: making it, claiming it, and keeping other runs out of it."""
