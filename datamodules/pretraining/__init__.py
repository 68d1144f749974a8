"""The data of pretraining: several sets that each keep their own labels."""
