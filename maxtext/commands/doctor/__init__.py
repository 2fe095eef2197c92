"""`maxtext doctor`: qualifies a machine, or all the machines of a job."""
