"""A Dask cluster as a second executor. Dask is imported only once a cluster is asked for."""
