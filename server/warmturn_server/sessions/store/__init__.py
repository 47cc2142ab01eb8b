"""Durable storage for sessions, as opaque records: SQLite for one machine, Valkey for several."""
