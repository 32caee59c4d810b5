"""How Python values that are not plain arrays cross from a worker to a client, with no pickle."""
