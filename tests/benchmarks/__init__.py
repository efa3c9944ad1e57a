"""graftd beside its peers: `make bench`. Each `rows_*` module adds rows to the table."""
