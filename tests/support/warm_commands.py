"""Run burnish and DVC in forks of a server that has done their imports, which saves seconds on each process.

A command starts as it always does. This module, as its `sitecustomize`, then hands its arguments, environment and
streams to a fork, and waits. The waiting process stands for the fork: it passes signals on, ends with the fork's
status, and takes the fork with it when it is killed.

A fork has the server's privileges and whatever the libraries read from the environment on import. So tests of
signals, permissions and start-up run their commands cold.
"""

import marshal
import os
import signal
import socket
import sys
from contextlib import contextmanager, suppress

SOCKET = "WARM_COMMANDS_SOCKET"
MODULES = ("burnish", "dvc", "burnish.tracking.shipper")
# What the commands import, much of it lazily. One that is missing here only costs time.
PACKAGES = """
    burnish.cli burnish.evaluation burnish.kinds burnish.runner burnish.tasks burnish.training.methods
    burnish.views dvc.commands dvc.repo dvc.stage
"""
LIBRARIES = """
    burnish.flows.pipeline configobj dulwich.ignore dulwich.index dulwich.worktree dvc.cachemgr dvc.cli.parser
    dvc.data_cloud dvc_data.hashfile.build dvc_data.hashfile.checkout dvc_data.hashfile.state email.policy networkx
    prefect.flow_engine prefect.task_engine tabulate
    burnish.training.train transformers.models.llama.modeling_llama
"""


@contextmanager
def warm_commands(folder, env):
    """Yield the environment in which commands start warm. `env` holds what is read on import, and PYTHONPATH."""
    import shutil
    import subprocess

    shutil.copy(__file__, folder / "sitecustomize.py")
    env = env | {"PYTHONPATH": f"{folder}{os.pathsep}{env['PYTHONPATH']}", SOCKET: str(folder / "socket")}
    command = [sys.executable, "-P", __file__]
    with subprocess.Popen(command, cwd=folder, env=os.environ | env, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline() == b"ready\n"
            yield env
        finally:
            server.kill()


def _hand_over():
    """Have a fork run this process's command, if it is one of `MODULES`."""
    program, *arguments = [word for word in sys.orig_argv[1:] if word != "-P"] or [""]
    if (name := arguments.pop(0) if program == "-m" else program.rpartition("/")[2]) not in MODULES:
        return
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(os.environ[SOCKET])
    socket.send_fds(connection, [b"."], [0, 1, 2, os.open(".", os.O_RDONLY)])
    connection.sendall(marshal.dumps((name, arguments, dict(os.environ), os.getpid())))
    replies = connection.makefile()
    fork = int(replies.readline())
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda received, _: os.kill(fork, received))
    if not (status := replies.readline()):
        os.kill(os.getpid(), signal.SIGKILL)
    os._exit(int(status))


def _warm_up():
    import gc
    import importlib
    import pkgutil
    from pathlib import Path

    from burnish.tracking.store import open_client

    for package in PACKAGES.split():
        for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
            importlib.import_module(module.name)
    for name in LIBRARIES.split():
        importlib.import_module(name)
    open_client(Path.cwd()).search_registered_models()
    gc.freeze()


def _serve():
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.create_server(os.environ[SOCKET], family=socket.AF_UNIX) as server:
        print("ready", flush=True)
        while True:
            connection, _ = server.accept()
            if not os.fork():
                server.close()
                try:
                    _run(connection)
                finally:
                    os._exit(1)
            connection.close()


def _run(connection):
    import atexit
    import logging
    import runpy
    import threading
    import traceback

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    *streams, folder = socket.recv_fds(connection, 1, 4)[1]
    name, arguments, env, waiting = marshal.load(connection.makefile("rb"))
    os.setsid()
    os.fchdir(folder)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.clear()
    os.environ.update(env)
    sys.argv, fork, exit_now = [name, *arguments], os.getpid(), os._exit
    if name == "dvc":
        # Prefect's handler, which DVC on its own would not have, prints DVC's errors again with a traceback.
        logging.root.handlers.clear()

    def end_with_the_waiting_process():
        with suppress(OSError):
            connection.recv(1)
        os.kill(fork, signal.SIGKILL)

    def report_and_exit(status):
        with suppress(OSError):
            connection.sendall(b"%d\n" % status)
        exit_now(status)

    # DVC's locks name their holder by its id, and burnish looks up that process's command line and parents.
    os.getpid, os._exit = lambda: waiting, report_and_exit
    connection.sendall(b"%d\n" % fork)
    threading.Thread(target=end_with_the_waiting_process, daemon=True).start()
    status = 0
    try:
        runpy.run_module(name, run_name="__main__")
    except SystemExit as end:
        status = end.code or 0
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    _warm_up()
    _serve()
elif __name__ == "sitecustomize":
    _hand_over()
