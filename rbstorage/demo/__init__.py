"""Real pixel environments, and the comparison with the stock storage that `rbstorage demo` runs."""
