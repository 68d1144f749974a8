"""Models that are named by their address on a hub, and the session of the W&B client."""
