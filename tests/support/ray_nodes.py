"""A Ray cluster on loopback: a head without cores, and a further node of one core for each line of input."""

import sys

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    folder, port = sys.argv[1:]
    head = {"num_cpus": 0, "temp_dir": folder, "gcs_server_port": int(port), "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    print("ready", flush=True)
    for _ in sys.stdin:
        cluster.add_node(num_cpus=1)
        print("ready", flush=True)
    cluster.shutdown()
