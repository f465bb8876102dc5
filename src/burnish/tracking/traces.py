"""Log an episode as an MLflow trace, with a span for each of the model's turns and each tool call."""

from collections import deque
from typing import Any

import mlflow
from mlflow import MlflowClient
from mlflow.entities import SpanType


def log_episode(client: MlflowClient, run_id: str, episode: dict[str, Any]) -> None:
    """Log a finished episode, and link it to a run. Its spans' times are those of logging, and mean nothing."""
    # Traces go to the process's tracking server, whichever client starts them.
    mlflow.set_tracking_uri(client.tracking_uri)
    experiment = client.get_run(run_id).info.experiment_id
    tags = {name: str(value) for name, value in episode["scores"].items()}
    root = mlflow.start_span_no_context(
        "episode", SpanType.AGENT, inputs={"messages": episode["prompt"]}, tags=tags, experiment_id=experiment
    )
    read, arguments = list(episode["prompt"]), deque[Any]()
    for turn in episode["messages"]:
        if turn["role"] == "assistant":
            span = mlflow.start_span_no_context("model", SpanType.CHAT_MODEL, root, {"messages": read})
            span.end({"choices": [{"message": turn}]})
            read, arguments = [], deque(call["function"]["arguments"] for call in turn.get("tool_calls", ()))
            continue
        read = [*read, turn]
        if turn["role"] == "tool":
            mlflow.start_span_no_context(turn["name"], SpanType.TOOL, root, arguments.popleft()).end(turn["content"])
    last = episode["fault"] or (episode["messages"][-1]["content"] if episode["messages"] else "")
    root.end(last, status="ERROR" if episode["fault"] else "OK")
    mlflow.flush_trace_async_logging()
    client.link_traces_to_run([root.trace_id], run_id)
