"""One NIXL agent reads scattered blocks of 4 KiB from another, and prints the seconds for all.

nixl_read.py CPU,CPU SECONDS BLOCKS
"""

import multiprocessing
import os
import statistics
import sys
import time
from multiprocessing.connection import Connection

import numpy as np
from nixl_cu12._api import nixl_agent, nixl_agent_config

BLOCK = 4096


def start(name: str, cpu: int, memory: np.ndarray) -> nixl_agent:
    os.sched_setaffinity(0, [cpu])
    agent = nixl_agent(name, nixl_agent_config(backends=["UCX"]))
    agent.register_memory([(memory.ctypes.data, memory.nbytes, 0, "")], "DRAM")
    return agent


def target(pipe: Connection, cpu: int, blocks: int) -> None:
    memory = np.ones(blocks * BLOCK, dtype=np.uint8)
    agent = start("target", cpu, memory)
    pipe.send((agent.get_agent_metadata(), memory.ctypes.data))
    pipe.recv()


def main() -> None:
    cpus = [int(cpu) for cpu in sys.argv[1].split(",")]
    seconds, blocks = float(sys.argv[2]), int(sys.argv[3])
    processes = multiprocessing.get_context("spawn")
    pipe, theirs = processes.Pipe()
    child = processes.Process(target=target, args=(theirs, cpus[1], blocks))
    child.start()
    theirs.close()
    memory = np.zeros(blocks * BLOCK, dtype=np.uint8)
    agent = start("initiator", cpus[0], memory)
    metadata, base = pipe.recv()
    peer = agent.add_remote_agent(metadata)
    # No two blocks that follow each other are neighbours, so NIXL cannot merge them.
    order = [at * 7 % blocks * BLOCK for at in range(blocks)]
    local, remote = (
        agent.get_xfer_descs([(first + at, BLOCK, 0) for at in order], "DRAM")
        for first in (memory.ctypes.data, base)
    )
    transfer = agent.initialize_xfer("READ", local, remote, peer)
    times: list[float] = []
    while len(times) < 4 or sum(times[1:]) < seconds:
        begun = time.perf_counter()
        state = agent.transfer(transfer)
        while state == "PROC":
            state = agent.check_xfer_state(transfer)
        times.append(time.perf_counter() - begun)
        assert state == "DONE"
    agent.release_xfer_handle(transfer)
    assert memory.all()
    pipe.send(None)
    child.join()
    print(statistics.median(times[1:]))


if __name__ == "__main__":
    main()
