"""Text files, workbooks and Parquet files to rows under a header."""
