"""A trained model from image to answer, what it predicts, and how it is run on many images."""
