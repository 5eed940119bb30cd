"""The agreement on views, driven through seeded interleavings with no process, clock or socket."""

import random
from collections import defaultdict, deque

import pytest

from smalti.distributed.control.membership import Membership
from smalti.distributed.control.messages import Join, Member, View


class Peer:
    def __init__(self, world, me, view):
        self.world, self.me = world, me
        self.machine = Membership(me, view, None, self)
        self.sends_left = None  # before it crashes, perhaps in the middle of a step
        self.is_dead = False
        self.held = 0
        self.promised = {}

    def send(self, receivers, message):
        for receiver in receivers:
            if self.sends_left == 0:
                self.world.crash(self)
            if not self.is_dead:
                self.world.put(self.me, receiver, message)
                self.sends_left = self.sends_left and self.sends_left - 1

    def freeze(self):
        self.held = self.promised.setdefault(self.machine.view.number, self.world.random.randrange(2))
        return {"lease": self.held}

    def install(self, view, departures):
        if not self.is_dead:
            assert self.world.views.setdefault(view.number, view) == view, "two views have one number"
            if view.number - 1 in self.promised:
                assert view.cuts["lease"] <= self.held, "a call is committed whose result a survivor lacks"
            for member in departures:
                self.world.put(self.me, member, "broken")

    def stop(self, error):
        self.world.hang_up(self)


class World:
    """Links deliver in order. A link between hosts may lose the last messages of a process that dies."""

    def __init__(self, seed, size, hosts):
        self.random, self.hosts = random.Random(seed), hosts
        members = tuple(map(self._member, range(size)))
        self.views = {0: View(0, members, {})}
        self.peers = {member: Peer(self, member, self.views[0]) for member in members}
        self.links, self.busy = defaultdict(deque), []

    def _member(self, rank):
        return Member(rank, f"{self.random.getrandbits(32):x}", str(rank % self.hosts), "")

    def running(self):
        return [peer for peer in self.peers.values() if not (peer.is_dead or peer.machine.stopped)]

    def put(self, sender, receiver, item):
        if not self.links[sender, receiver]:
            self.busy.append((sender, receiver))
        self.links[sender, receiver].append(item)

    def hang_up(self, peer):
        for other in self.peers.keys() - {peer.me}:
            self.put(peer.me, other, "broken")

    def crash(self, peer):
        if not peer.is_dead:
            peer.is_dead = True
            for other in sorted(self.peers.keys() - {peer.me}):
                link = self.links[peer.me, other]
                while other.host != peer.me.host and len(link) > 1 and self.random.random() < 0.5:
                    link.pop()
                self.put(peer.me, other, "died" if other.host == peer.me.host else "broken")

    def join(self, rank):
        me = self._member(rank)
        members = [peer.me for peer in self.running() if peer.machine.view]
        self.peers[me] = Peer(self, me, None)
        for member in members:
            self.put(me, member, Join())
        return self.peers[me]

    def tell(self, peer, event, *arguments):
        if not peer.is_dead:
            getattr(peer.machine, event)(*arguments)
            peer.machine.step()

    def deliver(self, most):
        for _ in range(most):
            if not self.busy:
                return
            place = self.random.randrange(len(self.busy))
            sender, receiver = self.busy[place]
            item = self.links[sender, receiver].popleft()
            if not self.links[sender, receiver]:
                self.busy[place] = self.busy[-1]
                self.busy.pop()
            if isinstance(item, str):
                self.tell(self.peers[receiver], "suspect" if item == "broken" else "witness_death", sender)
            else:
                self.tell(self.peers[receiver], "receive", sender, item)

    def settle(self):
        """Those who are left must all be in the last view, which holds nobody else."""
        while True:
            self.deliver(10**7)
            assert not self.busy, "the ranks never fall silent"
            if not (stuck := [peer for peer in self.running() if peer.machine.stuck]):
                break
            stuck[0].machine.give_up()
        members = [peer for peer in self.running() if peer.machine.view]
        for peer in members:
            assert peer.machine.view == self.views[max(self.views)]
            assert set(peer.machine.view.members) == {peer.me for peer in members}
        return members


SCALES = [(2, 300), (3, 600), (5, 400), (8, 100), (16, 15), (64, 1)]


@pytest.mark.parametrize(("size", "seeds"), SCALES)
def test_no_fault_splits_the_job_or_leaves_it_undecided(size, seeds):
    for seed in range(seeds):
        world = World(seed, size, hosts=1 + (seed + 7) % size)
        draw = world.random
        for _ in range(draw.randint(1, 6)):
            if not (members := [peer for peer in world.running() if peer.machine.view]):
                break
            peer, other = draw.choice(members[: draw.choice([2, size])]), draw.choice(members)
            match draw.randrange(6):
                case 0:
                    world.crash(peer)
                case 1:
                    peer.sends_left = draw.randrange(3 * size)
                case 2:
                    world.tell(peer, "suspect", other.me)
                case 3:
                    world.tell(peer, "refresh", peer.machine.view.number)
                case 4:
                    side = draw.sample(members, len(members) // 2)
                    for inside, outside in [(a, b) for a in side for b in members if b not in side]:
                        world.put(inside.me, outside.me, "broken")
                        world.put(outside.me, inside.me, "broken")
                case 5 if all(each.machine.view for each in world.running()):
                    world.join(draw.randrange(size + 1))
            world.deliver(draw.randrange(draw.choice([4, 8 * size, 2 * size * size])))
        world.settle()


@pytest.mark.parametrize(("size", "seeds"), SCALES[1:])
def test_the_survivors_of_a_minority_of_crashes_all_go_on_and_admit_a_replacement(size, seeds):
    for seed in range(seeds):
        world = World(seed, size, hosts=1 + (seed + 7) % size)
        victims = world.random.sample(world.running()[: size // 2 + 1], world.random.randint(1, (size - 1) // 2))
        for victim in victims[1:]:
            victim.sends_left = world.random.randrange(3 * size)
        world.crash(victims[0])
        world.deliver(world.random.randrange(size * size))
        for victim in victims:
            world.crash(victim)
        assert len(world.settle()) == size - len(victims)
        assert world.join(victims[0].me.rank) in world.settle()
