"""vLLM as a server of the stage's own, on loopback and on devices of its own."""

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
    """Its death is an error at once, and `timeout` seconds without a sign of work are one too."""

    def __init__(self, launch: VllmArgs, devices: Sequence[str], timeout: float, log: Path) -> None:
        super().__init__(launch)
        self.timeout, self.log, self.url = timeout, log, f"http://127.0.0.1:{(port := free_port())}"
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._http = httpx.Client(base_url=self.url, timeout=None, limits=limits, trust_env=False)
        options = launch.engine_arguments() | {"host": "127.0.0.1", "port": port, "uvicorn_log_level": "warning"}
        options["tensor_parallel_size"] = launch.tensor_parallel
        if launch.hardware.device.type == "cuda":
            options |= {"tensor_parallel_size": len(devices), "weight_transfer_config": json.dumps({"backend": "nccl"})}
        command: list[Any] = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", options.pop("model")]
        for name, value in options.items():
            flag = f"--{name.replace('_', '-')}"
            command += [flag] if value is True else [flag, str(value)] if value else []
        # The trainer's end of the weights' transfer reads this too.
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
            self._await({pool.submit(self._reply, *one): partial(replied, i) for i, one in enumerate(orders)})
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def watching(self, call: Callable[[], object]) -> None:
        """Make a call that would wait for ever on a dead server, as a collective does."""
        future: Future[object] = Future()

        def run() -> None:
            try:
                future.set_result(call())
            except Exception as error:  # noqa: BLE001 (the waiting thread raises it)
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        self._await({future: lambda _: None})

    def post(self, route: str, body: dict[str, Any]) -> httpx.Response:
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
        scored = choice["prompt_logprobs"][1:]
        return VllmOutput.of_prompt(
            prompt, [{int(token): one["logprob"] for token, one in known.items()} for known in scored]
        )

    def _await_start(self) -> None:
        silence = _Silence(self.timeout)
        while self._get("/health") is None:
            self._check(silence, self.log.stat().st_size)
            time.sleep(0.5)

    def _await(self, pending: dict[Future[Any], Callable[[Any], None]]) -> None:
        silence = _Silence(self.timeout)
        while pending:
            done = wait(pending, 1, FIRST_COMPLETED).done
            for future in done:
                try:
                    result = future.result()
                except httpx.TransportError as error:
                    raise self._failure("died or dropped a request") from error
                pending.pop(future)(result)
            # A long answer can outlast the timeout, so its count of tokens tells whether the server is at work.
            self._check(silence, object() if done else self._tokens_so_far())

    def _tokens_so_far(self) -> list[str] | None:
        text = self._get("/metrics")
        return (text and [line for line in text.splitlines() if line.startswith(_COUNTERS)]) or None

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
    """The time since a sign of life last changed. None is no sign."""

    def __init__(self, limit: float) -> None:
        self.limit, self.since = limit, time.monotonic()
        self.sign: object = None

    def is_too_long(self, sign: object) -> bool:
        if sign is not None and sign != self.sign:
            self.sign, self.since = sign, time.monotonic()
        return time.monotonic() - self.since > self.limit
