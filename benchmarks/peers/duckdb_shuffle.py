"""DuckDB reads a CSV file, shuffles its rows and writes Parquet: duckdb_shuffle.py CSV PARQUET."""

import sys

import duckdb

source, target = sys.argv[1:]
duckdb.read_csv(source).order("random()").write_parquet(target)
