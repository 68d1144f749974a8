"""Results as the terminal, the HTML pages and W&B show them."""
