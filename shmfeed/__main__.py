"""`python -m shmfeed`."""

from shmfeed.cli import main

main()
