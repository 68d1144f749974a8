"""A local server that answers as much of W&B's protocol as the real client needs for runs and artifacts."""

import base64
import contextlib
import gzip
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

TEAM = "team"


@dataclass
class Artifact:
    id: str
    project: str
    name: str
    version: int
    made_by: str
    digest: str
    metadata: str | None
    files: list = field(default_factory=list)


@dataclass
class Run:
    settings: dict = field(default_factory=dict)
    summary: dict = field(default_factory=dict)
    used: list = field(default_factory=list)

    @property
    def config(self):
        return {key: one["value"] for key, one in json.loads(self.settings["config"]).items()}


class WandbServer(ThreadingHTTPServer):
    """Keeps `runs` by id, `artifacts`, uploaded `files` by path, and every request's body in `received`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), WandbHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.artifacts, self.files, self.received, self.by_digest = {}, [], {}, [], {}
        self.lock, self.accepts_logins = threading.Lock(), True

    def latest(self, name):
        return [one for one in self.artifacts if one.name == name][-1]

    def answer(self, operation, variables):
        """The client makes do with an empty answer to any other operation."""
        with self.lock:
            return getattr(self, f"on_{operation.lower()}", lambda _: {})(variables.get("input", variables))

    def on_viewer(self, _):
        return {"viewer": {"id": "1", "entity": TEAM, "username": "someone", "flags": "{}", "teams": {"edges": []}}}

    on_getviewer = on_getdefaultentity = on_viewer

    def on_serverfeaturesquery(self, _):
        return {"serverInfo": {"features": []}}

    def on_upsertbucket(self, given):
        name = given.get("name") or given["id"]
        settings = self.runs.setdefault(name, Run()).settings
        settings |= {key: value for key, value in given.items() if value is not None}
        project = {"id": "1", "name": settings["project"], "entity": {"id": "1", "name": TEAM}}
        bucket = {"id": name, "name": name, "displayName": settings.get("displayName"), "project": project}
        return {"upsertBucket": {"bucket": bucket, "inserted": True}}

    def on_createrunfiles(self, given):
        files = [{"name": name, "uploadUrl": self._address(given["run"], name)} for name in given["files"]]
        return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}

    def on_artifacttype(self, _):
        return {"project": None}

    def on_createartifact(self, given):
        project, name = given["projectName"], given["artifactCollectionName"]
        version = sum((one.project, one.name) == (project, name) for one in self.artifacts)
        made = Artifact(
            str(len(self.artifacts)), project, name, version, given["runName"], given["digest"], given.get("metadata")
        )
        self.artifacts.append(made)
        artifact = {"id": made.id, "state": "PENDING", "artifactSequence": {"latestArtifact": None}}
        return {"createArtifact": {"artifact": artifact}}

    def on_createartifactmanifest(self, given):
        file = {"id": "1", "uploadUrl": self._address(given["artifactID"], "manifest"), "uploadHeaders": []}
        return {"createArtifactManifest": {"artifactManifest": {"id": given["artifactID"], "file": file}}}

    def on_updateartifactmanifest(self, given):
        created = self.on_createartifactmanifest({"artifactID": given["artifactManifestID"]})
        return {"updateArtifactManifest": created["createArtifactManifest"]}

    def on_createartifactfiles(self, given):
        nodes = []
        for file in given["artifactFiles"]:
            number, name = file["artifactID"], file["name"]
            self.artifacts[int(number)].files.append(name)
            self.by_digest[base64.b64decode(file["md5"]).hex()] = f"/files/{number}/{name}"
            nodes.append({"uploadUrl": self._address(number, name), "uploadHeaders": [], "artifact": {"id": number}})
        return {"createArtifactFiles": {"files": {"edges": [{"node": node} for node in nodes]}}}

    def on_commitartifact(self, given):
        return {"commitArtifact": {"artifact": {"id": given["artifactID"], "digest": ""}}}

    def on_useartifact(self, given):
        used = self.artifacts[int(given["artifactID"])]
        self.runs[given["runName"]].used.append(f"{used.name}:v{used.version}")
        return {"useArtifact": {"artifact": {"id": used.id}}}

    def on_fetchartifactmanifest(self, given):
        return {"artifact": {"currentManifest": {"file": {"directUrl": self._address(given["id"], "manifest")}}}}

    def on_artifactmembershipbyname(self, given):
        name, _, alias = given["name"].partition(":")
        versions = [one for one in self.artifacts if (one.project, one.name) == (given["project"], name)]
        found = versions[-1:] if alias == "latest" else [one for one in versions if f"v{one.version}" == alias]
        return {"project": {"artifactCollectionMembership": _membership(*found) if found else None}}

    def _address(self, owner, name):
        return f"{self.url}/files/{owner}/{quote(name)}"


def _membership(one):
    project = {"id": "1", "internalId": "1", "name": one.project, "entity": {"name": TEAM}}
    collection = {"__typename": "ArtifactSequence", "name": one.name, "project": project}
    shared = {"id": one.id, "versionIndex": one.version, "createdAt": "2020-01-01T00:00:00", "aliases": []}
    artifact = shared | dict.fromkeys(["description", "historyStep", "commitHash", "updatedAt"])
    artifact |= {"artifactSequence": collection, "artifactType": {"name": "model"}, "metadata": one.metadata}
    artifact |= {"ttlDurationSeconds": 0, "ttlIsInherited": False, "tags": [], "state": "COMMITTED"}
    artifact |= {"size": 1, "digest": one.digest, "fileCount": len(one.files)}
    return shared | {"artifactCollection": collection, "artifact": artifact}


class WandbHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self._body())
        if not self.server.accepts_logins:
            self.send_error(401)
        elif self.path.endswith("/file_stream"):
            for line in request.get("files", {}).get("wandb-summary.json", {}).get("content", []):
                self.server.runs[self.path.split("/")[-2]].summary |= json.loads(line)
            self._send(b"{}")
        else:
            operation = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])[1]
            self._send(json.dumps({"data": self.server.answer(operation, request.get("variables") or {})}).encode())

    def do_PUT(self):
        self.server.files[unquote(self.path)] = self._body()
        self._send(b"")

    def do_GET(self):
        digests = [part for part in self.path.split("/") if part in self.server.by_digest]
        self._send(self.server.files[self.server.by_digest[digests[0]] if digests else unquote(self.path)])

    def _body(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        self.server.received.append(body)
        return body

    def _send(self, body):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(patch, home):
    """Yield a running server, at which the `MonkeyPatch` points the client. Its login is kept under `home`."""
    with WandbServer() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {"WANDB_MODE": "online", "WANDB_BASE_URL": server.url, "WANDB_API_KEY": "0" * 40}
        for name, value in (variables | {"NETRC": str(home / "netrc")}).items():
            patch.setenv(name, value)
        try:
            yield server
        finally:
            server.shutdown()
