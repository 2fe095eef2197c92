"""Documents that are tokenised while they are trained on: a table of rows, built as it is read."""
