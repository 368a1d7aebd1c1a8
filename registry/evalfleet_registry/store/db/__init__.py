"""The database: connections, migrations and backups."""
