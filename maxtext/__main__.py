from maxtext.cli.main import run

run()
