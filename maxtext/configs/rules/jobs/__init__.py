"""The rules of single jobs. Each file has the name of its command."""
