"""A UCXX server in another process echoes each kind of message, as a Dask worker would use them."""

import asyncio
import multiprocessing
from multiprocessing.connection import Connection

import numpy as np
import ucxx
from ucxx._lib_async import Endpoint

LENGTHS = [1, 1000, 1 << 20]


async def serve(pipe: Connection) -> None:
    done = asyncio.Event()

    async def echo(endpoint: Endpoint) -> None:
        for length in LENGTHS:
            room = np.empty(length, dtype=np.uint8)
            await endpoint.recv(room)
            await endpoint.send(room)
            await endpoint.am_send(await endpoint.am_recv())
            await endpoint.send_multi(await endpoint.recv_multi())
        await endpoint.recv(np.empty(1, dtype=np.uint8))
        await endpoint.close()
        done.set()

    listener = ucxx.create_listener(echo)
    pipe.send(listener.port)
    await done.wait()
    listener.close()


def server(pipe: Connection) -> None:
    asyncio.run(serve(pipe))
    ucxx.stop_notifier_thread()


async def call(port: int) -> None:
    # The endpoints tell each other their tags through a stream.
    endpoint = await ucxx.create_endpoint("127.0.0.1", port)
    for length in LENGTHS:
        out = np.random.randint(256, size=length, dtype=np.uint8)
        room = np.empty_like(out)
        await endpoint.send(out)
        await endpoint.recv(room)
        await endpoint.am_send(out)
        echoes = [room, await endpoint.am_recv()]
        await endpoint.send_multi([out, out])
        echoes += await endpoint.recv_multi()
        assert [bytes(echo) for echo in echoes] == [bytes(out)] * 4
    await endpoint.send(np.empty(1, dtype=np.uint8))
    while endpoint.alive:
        await asyncio.sleep(0.01)


def main() -> None:
    processes = multiprocessing.get_context("spawn")
    pipe, theirs = processes.Pipe()
    child = processes.Process(target=server, args=(theirs,), daemon=True)
    child.start()
    theirs.close()
    asyncio.run(call(pipe.recv()))
    ucxx.stop_notifier_thread()
    child.join()
    assert child.exitcode == 0


if __name__ == "__main__":
    main()
