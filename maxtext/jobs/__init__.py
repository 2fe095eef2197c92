"""From a `Config` to a `Job`: one file for each job, and the parts that they share."""
