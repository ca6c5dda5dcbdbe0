"""What happens to a store once or seldom: save, load, resume and close."""
