"""A Ray cluster of two nodes, for a program in the sandbox.

The second node has its own network, processes and disk: its $VOLUME is another file system. Both
see $TMPDIR, as they would a shared one.
"""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import ray

HEAD, OTHER = "10.0.0.1", "10.0.0.2"
_STORE_BYTES = 200 * 2**20
_NODE = f"""
set -e
echo unshared
read cable_is_in
ip link set lo up
ip address add {OTHER}/24 dev other
ip link set other up
mount -t tmpfs -o size=512m tmpfs /dev/shm
mount -t tmpfs -o size=64m tmpfs "$VOLUME"
"$0" -m ray.scripts.scripts start --address="$1" --node-ip-address={OTHER} --num-cpus=1 \\
    --object-store-memory={_STORE_BYTES} --block >&2
"""


def stay_on_this_network():
    assert [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]
    # Unless told its provider, Ray asks the clouds' metadata servers, even with statistics off.
    (Path.home() / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")


def start_head(**options):
    stay_on_this_network()
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
    # The address is on a bridge, since the cable vanishes with the node at its other end.
    _ip("link add head type bridge")
    _ip("link add cable type veth peer name other")
    _ip("link set cable master head up")
    _ip(f"address add {HEAD}/24 dev head")
    _ip("link set head up")
    options = {"num_cpus": 1, "object_store_memory": _STORE_BYTES, **options}
    return ray.init(include_dashboard=False, _node_ip_address=HEAD, **options)


def _ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def start_other_node(head):
    """Killing the process that it returns ends everything on that node at once."""
    unshare = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    command = [*unshare, "bash", "-c", _NODE, sys.executable, head.address_info["gcs_address"]]
    node = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert node.stdout.readline() == "unshared\n"
    _ip(f"link set other netns {node.pid}")
    print(file=node.stdin, flush=True)
    while len(ray.nodes()) < 2:
        try:
            raise RuntimeError(f"The second node ended with status {node.wait(0.2)}.")
        except subprocess.TimeoutExpired:
            continue
    return node
