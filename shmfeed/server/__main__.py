"""The server's entry point. Its one argument is its Settings, as JSON."""

import os
import resource
import sys

import msgspec

from shmfeed.processes.control import Settings
from shmfeed.server.loop import Server

# Each worker and client takes a few descriptors, and the soft limit may be as low as 256.
resource.setrlimit(resource.RLIMIT_NOFILE, (min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 65536),) * 2)
server = Server(msgspec.json.decode(sys.argv[1], type=Settings))
if error := server.run():
    print(f"shmfeed: {error}", file=sys.stderr, flush=True)
# Clients learn of the end as their sockets close, which is now: after the workers have gone.
os._exit(bool(error))
