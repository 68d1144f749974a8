"""The public sets that chestlab knows by name: what they are, how they are downloaded, and where they are kept."""
