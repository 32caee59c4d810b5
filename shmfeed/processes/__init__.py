"""What runs in the processes that hold the pipeline: the origin, templates and workers."""
