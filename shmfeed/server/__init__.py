"""The server: its scheduler, its event loop, and the template and workers that it directs."""
