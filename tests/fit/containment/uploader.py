"""Listens on servers of its own, runs a contained script that uploads to them, and prints what arrived.

It must be started in a new network namespace. There, `FAR` is routed to the servers, though no interface has it.
"""

import json
import select
import socket
import subprocess
import sys

FAR, PORT = "10.99.0.2", 8123


def main(command):
    subprocess.run(f"ip link set lo up && ip route add local {FAR} dev lo", shell=True, check=True)
    stream, datagrams = socket.create_server(("", PORT)), socket.socket(type=socket.SOCK_DGRAM)
    datagrams.bind(("", PORT))
    run = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    arrivals = 0
    while ready := select.select([stream, datagrams], [], [], 0)[0]:
        arrivals += 1
        if ready[0] is stream:
            stream.accept()
        else:
            datagrams.recv(100)
    print(json.dumps({**run, "arrivals": arrivals}))


if __name__ == "__main__":
    main(sys.argv[1:])
