"""What a client does with a running server, and the credentials of the servers here."""

import json
import secrets

API_KEY, ADMIN_KEY = "user-key", "admin-key"
USER = {"Authorization": f"Bearer {API_KEY}"}
ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}
ACCOUNT = ("ada", "lovelace")
ALLOWED_HOST, ALLOWED_ORIGIN = "proxy.example", "https://client.example"


def get(server, path, **params):
    response = server.http.get(path, params=params)
    assert response.status_code == 200, response.text
    return response.json()


def post(server, path, headers=None, **body):
    response = server.http.post(path, json=body, headers=headers)
    assert response.status_code == 200, response.text
    return response.json()


def stream(server, path, **body):
    """The chunks of a reply, which must end with [DONE]."""
    response = server.http.post(path, json={**body, "stream": True})
    assert response.status_code == 200, response.text
    assert response.headers["Content-Type"].startswith("text/event-stream")
    *chunks, last = event_data(response.text.splitlines())
    assert last == "[DONE]"
    return list(map(json.loads, chunks))


def event_data(lines):
    return (line.removeprefix("data: ") for line in lines if line.startswith("data: "))


def assert_error(response, status, code=None):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() >= {"message", "type", "param", "code"}
    assert error["message"]
    assert error["code"] == code
    if response.url.path.startswith("/v1/internal/"):
        assert response.json()["detail"]


def open_tab(server, label):
    """Selects a tab of the page, as a browser does. Returns its first updates, by each control's label."""
    config = get(server, "/config")
    labels = {each["id"]: each["props"].get("label") or each["id"] for each in config["components"]}
    tab = next(
        each["id"]
        for each in config["components"]
        if (each["type"], labels[each["id"]]) == ("tabitem", label)
    )
    event = next(each for each in config["dependencies"] if [tab, "select"] in each["targets"])
    session = secrets.token_hex(4)
    data = [None] * len(event["inputs"])
    post(server, "/gradio_api/queue/join", data=data, fn_index=event["id"], session_hash=session)
    with server.http.stream("GET", "/gradio_api/queue/data", params={"session_hash": session}) as response:
        messages = map(json.loads, event_data(response.iter_lines()))
        updates = next(message for message in messages if "output" in message)["output"]["data"]
    return {labels[control]: update for control, update in zip(event["outputs"], updates, strict=True)}
