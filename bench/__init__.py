"""The project's own benchmark suites. Run `python -m bench --help`."""
