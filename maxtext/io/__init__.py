"""Files and the hub: everything that is read from or written to somewhere."""
