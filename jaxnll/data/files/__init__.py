"""From a file to typed columns, through DuckDB."""
