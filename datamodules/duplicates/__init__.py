"""Finding the same image twice, even after it was resized, cropped or given another grey scale."""
