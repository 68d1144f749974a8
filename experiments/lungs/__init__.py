"""A segmenter as a model of its own, and pictures as a model that looks only at the lungs sees them."""
