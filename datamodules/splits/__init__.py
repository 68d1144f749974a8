"""Dividing images into training, validation and test sets that share no patient and no duplicate."""
