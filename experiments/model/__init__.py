"""The trained model: what it predicts, how it is stored, and how it is run on many images."""
