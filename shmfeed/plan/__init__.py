"""Which rows make which batch, and the tasks that lead to it. Nothing here starts a process or waits."""
