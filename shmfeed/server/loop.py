"""The server's event loop: turns sockets into the scheduler's events, and its commands into messages."""

import os
import signal
import socket
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from shmfeed import protocol, runtime
from shmfeed.errors import ServerError, ShmfeedError
from shmfeed.linux import memory, processes, sockets
from shmfeed.plan.budget import Demand
from shmfeed.plan.summary import Plan
from shmfeed.processes.control import Settings
from shmfeed.protocol import Failure, Notice, Raw, Stats, Welcome, encode
from shmfeed.server.crew import Crew
from shmfeed.server.dispatcher import Send
from shmfeed.server.door import Door
from shmfeed.server.link import Link, Poller
from shmfeed.server.scheduler import Client, Scheduler

MAX_CLIENTS = 256
# Requests in one second, apart from taking what was sent. A client that opens streams in a loop makes about 2,000.
MAX_REQUESTS = 20_000
MAX_UNREAD_NOTICES = 100_000
HANDSHAKE_SECONDS = 10
TICK_SECONDS = 0.1
_REQUESTS = msgspec.msgpack.Decoder(protocol.Request)


@dataclass(eq=False)
class Peer:
    pid: int
    since: float
    address: str
    link: Link = None  # type: ignore[assignment]
    notices: Any = None
    client: Client | None = None
    requests: int = 0
    second: int = 0


class Server:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.began = settings, time.monotonic()
        self.now = self._checked = self.began
        self.poller, self.peers = Poller(), list[Peer]()
        self.scheduler: Scheduler | None = None
        self.owner = None if settings.owner is None else socket.socket(fileno=settings.owner)
        self.stopping = self.serving = False

    def run(self) -> ShmfeedError | None:
        """Serve until stopped. Returns the error that ended it, if nobody was there to be told."""
        with ExitStack() as cleanup:
            try:
                self._set_up(cleanup)
                while not self.stopping:
                    self._turn()
            except ShmfeedError as error:
                farewell = Welcome(protocol.VERSION, failure=Raw(encode(Failure.of(error))))
                for peer in self.peers:
                    peer.link.send(farewell)
                if self.owner is None or self.serving:
                    return None if self.settings.owned else error
                with suppress(OSError):
                    self.owner.sendall(protocol.frame(farewell))
        return None

    def _set_up(self, cleanup: ExitStack) -> None:
        self.folder = cleanup.enter_context(runtime.Folder(self.settings.folder))
        self.door = (
            cleanup.enter_context(Door(self.folder, name, self.poller)) if (name := self.settings.name) else None
        )
        # The handlers only wake the loop.
        signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD):
            signal.signal(number, lambda *_: None)
        self.poller.add(signals, lambda _: self._signalled(os.read(signals, 4096)))
        if self.owner:
            self.poller.add(self.owner.fileno(), lambda _: setattr(self, "stopping", True))
        self.crew = Crew(self.poller, self.settings, self._planned)
        cleanup.callback(self._empty_arena)
        cleanup.callback(self.crew.dismiss)
        cleanup.callback(self._remove_addresses)
        import zmq  # Only now, so that the template starts up meanwhile.

        self.zmq, self.context = zmq, zmq.Context()

    def _empty_arena(self) -> None:
        """A client that keeps one batch keeps the arena in existence, so all that no client holds is given back."""
        if self.scheduler and self.scheduler.shared:
            for peer in list(self.peers):
                peer.link.drain()
            memory.free_all_but(memory.attach(self.arena), self.scheduler.held_regions())

    def _remove_addresses(self) -> None:
        for peer in self.peers:
            self.folder.remove(peer.address)

    def _signalled(self, numbers: bytes) -> None:
        self.stopping |= any(number != signal.SIGCHLD for number in numbers)
        self.crew.reap()

    def _planned(self, plan: Plan) -> tuple[Scheduler, int]:
        settings = self.settings
        budget = Demand.here(plan, settings.workers, shared=settings.name is not None).budget(settings.memory)
        self.arena = memory.create("arena", budget.arena)
        self.scheduler = Scheduler(budget, timeout=settings.timeout, now=self.began)
        return self.scheduler, self.arena

    def _open_doors(self) -> None:
        self.serving = True
        processes.trim_heap()
        if self.owner:
            self.poller.remove(self.owner.fileno())
            self._admit(self.owner)
        if self.door:
            self.door.open(self._admit)
        if address := os.environ.get("NOTIFY_SOCKET") if not self.settings.owned else None:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd, suppress(OSError):
                systemd.sendto(b"READY=1", address.replace("@", "\0", address.startswith("@")))

    def _turn(self) -> None:
        # With nothing under way there is no timer, so an idle server uses no CPU.
        is_busy = (self.scheduler and self.scheduler.dispatcher.roster.tasks) or self.crew.busy
        timed = is_busy or (self.door and self.door.due) or any(not peer.notices for peer in self.peers)
        self.poller.poll(TICK_SECONDS if timed else None)
        self.now = now = time.monotonic()
        if now > self._checked + TICK_SECONDS / 2:
            self._check(now)
        if scheduler := self.scheduler:
            if not self.serving and len(scheduler.dispatcher.roster.idle) == scheduler.budget.workers:
                self._open_doors()
            while not self._advance(scheduler, now):
                pass
            if pause := scheduler.spare_seconds():
                # Events gather meanwhile, and many cost less together than each alone.
                time.sleep(pause)

    def _check(self, now: float) -> None:
        self._checked = now
        self.crew.check(now)
        if self.door and self.door.due and now > self.door.due and self.serving:
            self._look_at(self.door)
        for peer in [peer for peer in self.peers if not peer.notices and now > peer.since + HANDSHAKE_SECONDS]:
            if peer is not self.peers[0] or not self.settings.owned:
                self._drop(peer)

    def _advance(self, scheduler: Scheduler, now: float) -> bool:
        """False if a client had to be dropped, which may let others go on."""
        scheduler.advance(now)
        for command in scheduler.dispatcher.take_commands():
            if type(command) is Send:
                self.crew.send(*command, now)
            else:
                self.crew.spawn(*command)
        if scheduler.plan.workers_have_epochs:
            # The hooks then run while the workers finish the epoch before.
            for stream in scheduler.streams:
                if stream.queue and not stream.stopped and stream.queue[-1].epoch - 1 in self.crew.templates:
                    self.crew.template(stream.queue[-1].epoch)
        told = [
            self._notify(peer, peer.client.take_notices())
            for peer in self.peers[:]
            if peer.client and peer.client.notices
        ]
        return all(told)

    def _look_at(self, door: Door) -> None:
        """If its name is lost, the clients that the server has may finish. Then it ends."""
        try:
            door.look()
        except ShmfeedError as error:
            if not self.peers:
                raise ServerError(f"The server's socket was removed, and it cannot listen again. {error}") from None

    def _admit(self, sock: socket.socket) -> None:
        assert self.scheduler is not None
        pid, uid = sockets.peer_of(sock)
        if uid != os.geteuid() or len(self.peers) >= MAX_CLIENTS:
            why = "belongs to another user" if uid != os.geteuid() else f"has its limit of {MAX_CLIENTS} clients"
            failure = Failure.of(ServerError(f"The server {why}. Start another."))
            with sock, suppress(OSError):
                sock.sendall(protocol.frame(Welcome(protocol.VERSION, failure=Raw(encode(failure)))))
            return
        peer = Peer(pid, time.monotonic(), f"{os.urandom(8).hex()}.notices")
        peer.link = Link(
            self.poller,
            sock,
            _REQUESTS,
            partial(self._hear, peer),
            partial(self._drop, peer),
            protocol.MAX_REQUEST,
        )
        self.peers.append(peer)
        info, shared = Raw(encode(self.scheduler.plan.info)), self.scheduler.shared
        peer.link.send(
            Welcome(protocol.VERSION, info=info, pid=os.getpid(), address=peer.address, shared=shared),
            (self.arena,),
        )

    def _hear(self, peer: Peer, request: protocol.Request) -> None:
        assert self.scheduler is not None
        client = peer.client
        if type(request) is protocol.Took and client and self.scheduler.took(client, request, self.now):
            return
        if peer.second != int(self.now):
            peer.second, peer.requests = int(self.now), 0
        peer.requests += 1
        if peer.requests > MAX_REQUESTS or isinstance(request, protocol.Listening) == bool(peer.notices):
            self._drop(peer)
        elif isinstance(request, protocol.Listening):
            peer.notices = self.context.socket(self.zmq.PUSH)
            peer.notices.setsockopt(self.zmq.LINGER, 0)
            peer.notices.setsockopt(self.zmq.SNDHWM, MAX_UNREAD_NOTICES)
            with suppress(ServerError):
                self.folder.renew()
            peer.notices.connect(f"ipc://{self.folder / peer.address}")
            self._notify(peer, [protocol.Answer(0, 0)])
            if not request.observer:
                peer.client = self.scheduler.join(peer.pid)
        elif isinstance(request, protocol.AskStats):
            self._notify(peer, [protocol.Answer(request.stream, self._stats(self.scheduler))])
        elif isinstance(request, protocol.Stop):
            self.stopping = True
        elif client:
            try:
                self.scheduler.request(client, request, self.now)
            except protocol.Misuse:
                self._drop(peer)

    def _notify(self, peer: Peer, notices: list[Notice]) -> bool:
        try:
            peer.notices.send(encode(notices), 1)  # zmq.NOBLOCK, whose enum is slow.
        except self.zmq.Again:
            self._drop(peer)
            return False
        return True

    def _drop(self, peer: Peer) -> None:
        assert self.scheduler is not None
        self.stopping |= self.settings.owned and peer is self.peers[0]
        self.peers.remove(peer)
        peer.link.close()
        self.folder.remove(peer.address)
        if peer.notices:
            peer.notices.close()
        if peer.client:
            self.scheduler.leave(peer.client)

    def _stats(self, scheduler: Scheduler) -> Stats:
        return scheduler.stats(
            time.monotonic(),
            pid=os.getpid(),
            origin_pid=self.crew.origin.pid if self.crew.origin else 0,
            template_pids=[process.pid for process in self.crew.templates.values() if process.pid],
            worker_pids=[process.pid for process in self.crew.workers.values() if process.pid],
        )
