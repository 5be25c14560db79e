"""Storage: tables, transactions, migrations and the change log."""
