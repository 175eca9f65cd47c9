"""The command line: configs, output directories and reports."""
