from _maxtext_forest.clash import require_own_package
from maxtext.cli.main import run

require_own_package()
run()
