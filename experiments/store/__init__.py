"""What is kept on disk: run folders, model descriptions, what was trained on, and migrations."""
