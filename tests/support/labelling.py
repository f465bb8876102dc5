"""A task with labels: name the colour in a request. Also a teacher that does it behind an endpoint."""

import json

from stage_runs import painting_rows, turn

COLOURS = ["black", "blue", "green", "grey", "red", "white"]
LEARNS = {"trainer": {"learning_rate": 3e-3, "num_train_epochs": 12}}


def colour_rows():
    """Demonstrations whose completion is the colour, with the thing in a column of its own."""
    rows = []
    for row in painting_rows():
        request, answer = row["messages"]
        fields = json.loads(answer["content"])
        rows.append({"messages": [request, turn("assistant", fields["colour"])], "thing": fields["thing"]})
    return rows


def unlabelled(rows):
    return [{"prompt": row["messages"][:1]} for row in rows]


def asked(request):
    return request.json["messages"][-1]["content"]


def colour_in(text):
    return next(colour for colour in COLOURS if colour in text)


def reply(content, finish_reason="stop", **message):
    choice = {"message": {"content": content, **message}, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 2}}


def teacher(request):
    return reply(colour_in(asked(request)))


def endpoint(server, **settings):
    return {"endpoint": f"{server.url}/v1", "name": "big-1", **settings}
