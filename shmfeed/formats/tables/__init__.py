"""What `table` needs. `convert`, `delimited`, `parquet` and `values` load Arrow, in a separate process."""
