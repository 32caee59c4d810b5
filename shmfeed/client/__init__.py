"""The client: its connection, leases and Feed, and one adapter for each framework."""
