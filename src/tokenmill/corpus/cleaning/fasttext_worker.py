"""The process that holds a fastText model. Its arguments are MODEL, LABEL and SOCKET.

fastText holds the GIL while it predicts, so threads gain nothing, and a model can take gigabytes. This process loads it
once. For each connection that arrives on SOCKET it forks a copy, which shares the model's memory and answers lists of
texts with lists of scores. It has no threads, so forking is safe here, as it would not be in the run's own process.
"""

import os
import socket
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any


def main(path: str, label: str, control: socket.socket) -> None:
    import fasttext

    model = fasttext.load_model(path)
    while arrived := socket.recv_fds(control, 1, 1)[1]:
        if not os.fork():
            control.close()
            with suppress(EOFError, OSError):
                _answer(Connection(arrived[0]), model, label)
            os._exit(0)
        os.close(arrived[0])
        while _ended_child(os.WNOHANG):
            pass
    while _ended_child(0):
        pass


def _answer(connection: Connection, model: Any, label: str) -> None:
    while True:
        labels, chances = model.predict([text.replace("\n", " ") for text in connection.recv()], k=-1)
        # A hierarchical softmax leaves out the labels that have next to no chance.
        pairs = zip(labels, chances, strict=True)
        connection.send([float(of[names.index(label)]) if label in names else 0.0 for names, of in pairs])


def _ended_child(options: int) -> int:
    try:
        return os.waitpid(-1, options)[0]
    except ChildProcessError:
        return 0


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], socket.socket(fileno=int(sys.argv[3])))
