"""Hosts as network namespaces on a bridge, all inside one more namespace that reaches nothing else."""

import os
import shutil
import subprocess
import time
from contextlib import ExitStack


def is_available():
    tools = all(map(shutil.which, ("ip", "unshare", "nsenter")))
    return tools and os.geteuid() == 0 and subprocess.run(["unshare", "--net", "true"], check=False).returncode == 0


class Network(ExitStack):
    """A namespace has no name, and lasts as long as the `cat` in it, which ends with this process."""

    def __init__(self, hosts):
        super().__init__()
        self.hosts = sorted(set(hosts))
        self._holders = {name: self._hold() for name in ("switch", *self.hosts)}
        self._ip("switch", "link add bridge type bridge", "link set bridge up")
        for host in self.hosts:
            pair = f"link add to-{host} type veth peer name wire netns {self._holders[host]}"
            self._ip("switch", pair, f"link set to-{host} master bridge up")
            self._ip(host, f"address add {self.address(host)}/24 dev wire", "link set wire up", "link set lo up")

    def _hold(self):
        holder = self.enter_context(subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE))
        while os.readlink(f"/proc/{holder.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
            time.sleep(0.005)
        return holder.pid

    def _ip(self, name, *commands):
        command = ["nsenter", f"--net={self.namespace(name)}", "ip", "-batch", "-"]
        subprocess.run(command, input="\n".join(commands), text=True, check=True)

    def namespace(self, host):
        return f"/proc/{self._holders[host]}/ns/net"

    def address(self, host):
        return f"192.0.2.{self.hosts.index(host) + 1}"

    def cut_off(self, host):
        """Its packets vanish, and nobody is told."""
        self._ip("switch", f"link set to-{host} nomaster")

    def reconnect(self, host):
        self._ip("switch", f"link set to-{host} master bridge")
