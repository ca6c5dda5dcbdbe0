"""Programs to run and to copy from. The tests import them."""
