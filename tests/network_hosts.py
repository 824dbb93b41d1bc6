"""Real hosts for pods: network namespaces on a bridge, each with its own address, hostname and /etc/hosts."""

import os
import shutil
import subprocess
import uuid


def get_skip_reason():
    if os.geteuid() != 0:
        return "network namespaces need root"
    if not (shutil.which("ip") and shutil.which("nft")):
        return "needs iproute2 and nftables"
    if subprocess.run(["unshare", "--net", "--mount", "--uts", "true"], capture_output=True).returncode:
        return "this machine does not allow new namespaces"
    return None


def run_ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


class Hosts:
    def __init__(self, directory, ipv6):
        self.directory, self.ipv6 = directory, ipv6
        self.switch = f"switch{uuid.uuid4().hex[:8]}"
        self.addresses, self.hostnames = {}, {}
        run_ip("netns", "add", self.switch)
        run_ip("-n", self.switch, "link", "add", "bridge0", "up", "type", "bridge", "mcast_snooping", "0")
        (directory / "nsswitch.conf").write_text("hosts: files\npasswd: files\ngroup: files\n")

    def add(self, pods, unresolved=()):
        for number, pod in enumerate(pods, start=1):
            address = self.addresses[pod] = f"fd00:77::{number}" if self.ipv6 else f"10.77.0.{number}"
            run_ip("netns", "add", pod)
            run_ip(
                "-n", pod, "link", "add", "eth0", "type", "veth", "peer", "name", f"port{number}", "netns", self.switch
            )
            run_ip("-n", self.switch, "link", "set", f"port{number}", "master", "bridge0", "up")
            subnet = [f"{address}/64", "nodad"] if self.ipv6 else [f"{address}/24"]
            run_ip("-n", pod, "address", "add", *subnet, "dev", "eth0")
            run_ip("-n", pod, "link", "set", "eth0", "up")
            run_ip("-n", pod, "link", "set", "lo", "up")
        self.write_hosts_files(unresolved=unresolved)

    def write_hosts_files(self, unresolved=()):
        """As in Kubernetes, a pod can always resolve its own name."""
        for pod in self.addresses:
            entries = [
                f"{address} {name}\n"
                for name, address in self.addresses.items()
                if name == pod or name not in unresolved
            ]
            (self.directory / f"hosts-{pod}").write_text("127.0.0.1 localhost\n::1 localhost\n" + "".join(entries))

    def use_node_hostnames(self):
        """Under `hostNetwork`, a pod has its node's name and /etc/hosts, which Debian and Ubuntu write like this."""
        for number, pod in enumerate(self.addresses):
            self.hostnames[pod] = f"node-{number}"
            with (self.directory / f"hosts-{pod}").open("a") as file:
                file.write(f"127.0.1.1 node-{number}\n")

    def get_address(self, pod):
        return pod

    def get_wrapper(self, pod):
        script = 'hostname "$1" && mount --bind "$2" /etc/hosts && mount --bind "$3" /etc/nsswitch.conf'
        script += ' && shift 3 && exec "$@"'
        files = [str(self.directory / f"hosts-{pod}"), str(self.directory / "nsswitch.conf")]
        namespaces = ["ip", "netns", "exec", pod, "unshare", "--uts", "--mount"]
        return [*namespaces, "sh", "-c", script, "sh", self.hostnames.get(pod, pod), *files]

    def partition(self, pod):
        """Drop the pod's packets in both directions, without a TCP reset."""
        rules = """table inet cut {
            chain in { type filter hook input priority 0; iifname "eth0" drop; }
            chain out { type filter hook postrouting priority 0; oifname "eth0" drop; }
        }"""
        subprocess.run(["ip", "netns", "exec", pod, "nft", "-f", "-"], input=rules, text=True, check=True)

    def close(self):
        for name in [*self.addresses, self.switch]:
            run_ip("netns", "delete", name)
