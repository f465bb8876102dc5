"""Read what a Prefect server has, through its HTTP API."""

from dataclasses import dataclass

import httpx
from workspaces import wait_until

ENDED = ("COMPLETED", "FAILED", "CANCELLED", "CRASHED")


@dataclass
class PrefectApi:
    url: str

    def post(self, route, **body):
        return self._request("POST", route, body)

    def _request(self, method, route, body=None):
        """Try again while the server's SQLite database is busy, as Prefect's own client does."""

        def send():
            response = httpx.request(method, f"{self.url}/{route}", json=body, timeout=60)
            return response.status_code != httpx.codes.SERVICE_UNAVAILABLE and response

        return wait_until(send).raise_for_status().json()

    def flow_runs(self, recipe):
        """The runs whose names start with a recipe's, oldest first. Tests share a server, so each has its own name."""
        runs = self.post("flow_runs/filter", sort="EXPECTED_START_TIME_ASC")
        return [run for run in runs if run["name"].split()[0] == recipe]

    def ended(self, run):
        def read():
            found = self._request("GET", f"flow_runs/{run['id']}")
            return found["state_type"] in ENDED and found

        return wait_until(read, 400, pause=1)

    def tasks(self, run, count):
        """The run's tasks by name, once `count` have ended. Prefect makes them from events, a little later."""

        def read():
            tasks = self.post("task_runs/filter", flow_runs={"id": {"any_": [run["id"]]}})
            return sum(task["state_type"] in ENDED for task in tasks) >= count and {
                task["name"]: task for task in tasks
            }

        return wait_until(read, 120, pause=0.5)

    def log(self, run, task=None):
        lines = self.post("logs/filter", logs={"flow_run_id": {"any_": [run["id"]]}})
        return "\n".join(line["message"] for line in lines if line["task_run_id"] == (task and task["id"]))

    def artifacts(self, run, task=None):
        """The data of a task's artifacts, or else of the flow run's own, by type."""
        found = self.post("artifacts/filter", artifacts={"flow_run_id": {"any_": [run["id"]]}})
        return {one["type"]: one["data"] for one in found if one["task_run_id"] == (task and task["id"])}

    def events(self, recipe, count):
        """The recipe's events as names and payloads, oldest first, once there are `count`."""

        def read():
            wanted = {"resource": {"id": [f"burnish.recipe.{recipe}"]}, "order": "ASC"}
            events = self.post("events/filter", filter=wanted)["events"]
            return len(events) >= count and [(event["event"], event["payload"]) for event in events]

        return wait_until(read, 120, pause=0.5)
