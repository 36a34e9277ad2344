from ooc_boost.cli.main import run

run()
