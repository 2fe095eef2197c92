from _maxtext_forest import run

run()
