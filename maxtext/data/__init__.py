"""From files to batches: readers, tokenizers, the token cache, data sets and the loader."""
