"""Two NIXL agents in two processes. One reads 4,096 blocks of the other's, and writes them back."""

import multiprocessing
import time
from multiprocessing.connection import Connection

import numpy as np
from nixl_cu12._api import nixl_agent, nixl_agent_config

BLOCKS = BLOCK = 4096


def start(name: str, memory: np.ndarray) -> nixl_agent:
    agent = nixl_agent(name, nixl_agent_config(backends=["UCX"]))
    agent.register_memory([(memory.ctypes.data, memory.nbytes, 0, "")], "DRAM")
    return agent


def contents() -> np.ndarray:
    return np.arange(BLOCKS * BLOCK // 4, dtype=np.uint32).reshape(BLOCKS, -1)


def target(pipe: Connection) -> None:
    memory = contents()
    agent = start("target", memory)
    pipe.send((agent.get_agent_metadata(), memory.ctypes.data))
    notes: list[bytes] = []
    while len(notes) < 2:
        notes += agent.get_new_notifs().get("initiator", [])
        time.sleep(0.01)
    pipe.send(notes == [b"READ", b"WRITE"] and np.array_equal(memory, contents() + 1))
    pipe.recv()


def main() -> None:
    processes = multiprocessing.get_context("spawn")
    pipe, theirs = processes.Pipe()
    child = processes.Process(target=target, args=(theirs,), daemon=True)
    child.start()
    theirs.close()
    memory = np.zeros_like(contents())
    agent = start("initiator", memory)
    metadata, base = pipe.recv()
    peer = agent.add_remote_agent(metadata)
    # No two blocks that follow each other are neighbours, so NIXL cannot merge them.
    order = [at * 7 % BLOCKS * BLOCK for at in range(BLOCKS)]
    local, remote = (
        agent.get_xfer_descs([(first + at, BLOCK, 0) for at in order], "DRAM")
        for first in (memory.ctypes.data, base)
    )
    for way in ("READ", "WRITE"):
        transfer = agent.initialize_xfer(way, local, remote, peer, way.encode())
        state = agent.transfer(transfer)
        while state == "PROC":
            state = agent.check_xfer_state(transfer)
        assert state == "DONE"
        agent.release_xfer_handle(transfer)
        if way == "READ":
            assert np.array_equal(memory, contents())
            memory += 1
    assert pipe.recv()
    pipe.send(None)
    child.join()
    assert child.exitcode == 0


if __name__ == "__main__":
    main()
