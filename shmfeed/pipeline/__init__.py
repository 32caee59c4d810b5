"""What the batches are: order, rank shares, seeding and the making of a batch. No processes, no sockets."""
