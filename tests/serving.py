"""Helpers that start a `fundus serve` process and call its API."""

import re
import shutil
from contextlib import contextmanager

import httpx

from tests.helpers import start_cli

GRADERS = "graders=[first,second,third]"


def copy_images(table_path, directory, count):
    directory.mkdir(exist_ok=True)
    return [shutil.copy(file, directory) for file in sorted(table_path.parent.glob("*.png"))[:count]]


@contextmanager
def run_server(user_count, *arguments):
    """Yield each user's URL. The server is stopped with SIGKILL."""
    process, addresses = start_cli("serve", "port=0", "device=cpu", *arguments), {}
    try:
        while len(addresses) < user_count:
            line = process.stdout.readline()
            assert line, "the server exited before printing every URL"
            addresses |= dict(re.findall(r"(\S+) \(\w+\): (http\S+)", line))
        yield addresses
    finally:
        process.kill()
        process.communicate()


def create_client(address):
    base, token = address.split("/?token=")
    return httpx.Client(base_url=base, headers={"Authorization": f"Bearer {token}"}, timeout=120, trust_env=False)


def submit_grading(client, image_id, label, **answer_fields):
    """Submit an answer as the grading page does, and return the case as it was before."""
    case, is_ungradable = client.get(f"/gradings/{image_id}").json(), label == "ungradable"
    answer = {"diagnoses": [] if is_ungradable else label.split("|"), "quality": label if is_ungradable else "good"}
    body = {
        "answer": answer | {"informed": case["informed"]} | answer_fields,
        "replaces": case["own"] and case["own"]["id"],
    }
    response = client.put(f"/gradings/{image_id}", json=body)
    assert response.status_code == 200, response.text
    return case
