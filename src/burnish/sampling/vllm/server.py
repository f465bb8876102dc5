"""vLLM as a server that the stage starts, on loopback and on devices of its own."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from burnish.sampling.vllm.base import LOOPBACK, VllmArgs, VllmFailure, VllmOutput, VllmRequest, VllmSampler
from burnish.system.servers import free_port

_REQUESTS_AT_ONCE = 256
_COUNTERS = ("vllm:prompt_tokens_total", "vllm:generation_tokens_total")


class VllmServer(VllmSampler):
    """Start a vLLM server and send it requests.

    It is an error if the server dies, or shows no sign of work for `timeout` seconds.
    """

    def __init__(self, launch: VllmArgs, devices: Sequence[str], timeout: float, log: Path) -> None:
        super().__init__(launch)
        self.timeout = timeout
        self.log = log
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._http = httpx.Client(base_url=self.url, timeout=None, limits=limits, trust_env=False)
        options = launch.engine_arguments() | {"host": "127.0.0.1", "port": port, "uvicorn_log_level": "warning"}
        options["tensor_parallel_size"] = launch.tensor_parallel
        if launch.hardware.device.type == "cuda":
            options |= {"tensor_parallel_size": len(devices), "weight_transfer_config": {"backend": "nccl"}}
        command: list[Any] = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", options.pop("model")]
        for name, value in options.items():
            flag = f"--{name.replace('_', '-')}"
            if value is True:
                command.append(flag)
            elif value:
                command += [flag, json.dumps(value) if isinstance(value, dict) else str(value)]
        # Set in this process, since the trainer's end of the weight transfer reads it too.
        unproxied = os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))
        os.environ["no_proxy"] = f"{unproxied},127.0.0.1".lstrip(",")
        # The routes that take new weights exist only in its development mode.
        environment = LOOPBACK | os.environ | {"VLLM_SERVER_DEV_MODE": "1", "CUDA_VISIBLE_DEVICES": ",".join(devices)}
        for name in ("VLLM_API_KEY", "VLLM_ENABLE_V1_MULTIPROCESSING"):
            environment.pop(name, None)
        with log.open("w") as file:
            # A session of its own, so that it outlasts a signal for as long as the trainer needs to save.
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            self.process = subprocess.Popen(command, env=environment, start_new_session=True, **streams)
        try:
            self._await_start()
        except BaseException:
            self.close()
            raise

    def serve(self, orders: Sequence[VllmRequest], replied: Callable[[int, VllmOutput], None]) -> None:
        pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
        try:
            pending: dict[Future[Any], Callable[[Any], None]] = {
                pool.submit(self._reply, prompt, fields): partial(replied, index)
                for index, (prompt, fields) in enumerate(orders)
            }
            self._await(pending)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def watching(self, call: Callable[[], object]) -> None:
        """Run `call` in a thread, and raise if the server dies or falls silent meanwhile.

        Use this for a call that would otherwise wait for ever, such as a collective.
        """
        future: Future[object] = Future()

        def run() -> None:
            try:
                future.set_result(call())
            except Exception as error:  # noqa: BLE001 (the waiting thread raises it)
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        self._await({future: lambda _: None})

    def post(self, route: str, body: dict[str, Any]) -> httpx.Response:
        """Post JSON to one of the server's routes, and raise `VllmFailure` if it refuses."""
        response = self._http.post(route, json=body)
        if response.is_error:
            raise VllmFailure(f"The vLLM server refused {route}: {response.text[:300]} Its log is {self.log}.")
        return response

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def _reply(self, prompt: list[int], fields: dict[str, Any]) -> VllmOutput:
        body = {"prompt": prompt, "return_token_ids": True, "return_tokens_as_token_ids": True, **fields}
        (choice,) = self.post("/v1/completions", body).json()["choices"]
        if "prompt_logprobs" not in fields:
            return VllmOutput(choice["token_ids"], choice["logprobs"]["token_logprobs"])
        choices = [
            {int(token): entry["logprob"] for token, entry in position.items()}
            for position in choice["prompt_logprobs"][1:]
        ]
        return VllmOutput.of_prompt(prompt, choices)

    def _await_start(self) -> None:
        silence = _Silence(self.timeout)
        while self._get("/health") is None:
            self._check(silence, self.log.stat().st_size)
            time.sleep(0.5)

    def _await(self, pending: dict[Future[Any], Callable[[Any], None]]) -> None:
        """Wait for the futures while watching the server, and pass each one's result to its callback."""
        silence = _Silence(self.timeout)
        while pending:
            done = wait(pending, 1, FIRST_COMPLETED).done
            for future in done:
                try:
                    result = future.result()
                except httpx.TransportError as error:
                    raise self._failure("died or dropped a request") from error
                pending.pop(future)(result)
            # A finished request is always a new sign of work. A long completion can outlast the timeout, so otherwise
            # the server's token counters are the sign.
            self._check(silence, object() if done else self._tokens_so_far())

    def _tokens_so_far(self) -> list[str] | None:
        """Return the server's token counters, or None if it gives none."""
        metrics = self._get("/metrics") or ""
        return [line for line in metrics.splitlines() if line.startswith(_COUNTERS)] or None

    def _get(self, route: str) -> str | None:
        with suppress(httpx.HTTPError):
            return self._http.get(route, timeout=2).raise_for_status().text
        return None

    def _check(self, silence: "_Silence", sign: object) -> None:
        if self.process.poll() is not None:
            raise self._failure(f"died with status {self.process.returncode}")
        if silence.is_too_long(sign):
            raise self._failure(f"was silent for resources.sampler_timeout ({self.timeout:g} s)")

    def _failure(self, what: str) -> VllmFailure:
        self.close()
        return VllmFailure(f"The vLLM server {what}. Its log is {self.log}.")


class _Silence:
    """A timer that restarts whenever a sign of work differs from the last one. None is no sign."""

    def __init__(self, limit: float) -> None:
        self.limit, self.since = limit, time.monotonic()
        self.sign: object = None

    def is_too_long(self, sign: object) -> bool:
        if sign is not None and sign != self.sign:
            self.sign, self.since = sign, time.monotonic()
        return time.monotonic() - self.since > self.limit
