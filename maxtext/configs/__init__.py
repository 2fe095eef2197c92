"""The config: the schema of its keys, their loader, and the rules between them."""
