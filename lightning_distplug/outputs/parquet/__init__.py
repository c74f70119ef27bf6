"""Outputs as a folder of Parquet files. It needs pyarrow, so it is imported only on use."""
