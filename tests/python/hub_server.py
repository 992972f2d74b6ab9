"""As much of the hub's HTTP interface as its client and `datasets` use, on loopback."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

_API = re.compile(
    r"/api/(?:models/)?((?:datasets/)?[^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?"
)
_FILE = re.compile(r"/((?:datasets/)?[^/]+/[^/]+)/(resolve)/([^/]+)/(.*)")


class HubServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos, self.fetched, self.requests = {}, set(), []
        self.private, self.token = {}, "hf_only_for_the_tests"
        self.address = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)

    def commit(self, repo, files):
        """Makes these files the repository's main branch, and returns their commit."""
        files = {
            name: data.encode() if isinstance(data, str) else data for name, data in files.items()
        }
        sha = hashlib.sha1(repr((repo, files)).encode()).hexdigest()
        self.repos.setdefault(repo, {}).update(dict.fromkeys((sha, "main"), (sha, files)))
        return sha

    def serve_this_process(self, monkeypatch):
        """Both libraries read their settings when they are imported."""
        import datasets
        from huggingface_hub import HfFileSystem, constants, hf_api

        home, template = Path("hub-home").absolute(), "/{repo_id}/resolve/{revision}/{filename}"
        settings = {
            "ENDPOINT": self.address,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.address + template,
        }
        settings |= {"HF_HUB_CACHE": str(home / "hub"), "HF_ASSETS_CACHE": str(home / "assets")}
        settings |= {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True}
        settings |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        own = {"HF_ENDPOINT": self.address, "HF_DATASETS_CACHE": home / "datasets"}
        own |= {"DOWNLOADED_DATASETS_PATH": home / "downloads", "HF_HUB_OFFLINE": False}
        own |= {"USE_PARQUET_EXPORT": False, "HF_UPDATE_DOWNLOAD_COUNTS": False}
        for name, value in own.items():
            monkeypatch.setattr(datasets.config, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", self.address)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        HfFileSystem.clear_instance_cache()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.server.requests.append(path := unquote(url.path))
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        if path.endswith(("/create", "/validate-yaml", "/preupload/main", "/commit/main")):
            return self.write(path, sent)
        if not (found := _API.fullmatch(path) or _FILE.fullmatch(path)):
            return self.answer(404)
        repo, kind, revision, name = found.groups()
        if repo not in self.server.repos:
            return self.answer(
                401, **{"X-Error-Code": "GatedRepo" if "gated" in repo else "RepoNotFound"}
            )
        if (revision or "main") not in self.server.repos[repo]:
            return self.answer(404, **{"X-Error-Code": "RevisionNotFound"})
        sha, files = self.server.repos[repo][revision or "main"]
        entries = _entries(files)
        if kind in (None, "revision"):
            siblings = [{"rfilename": name} for name in files]
            return self.answer(
                200,
                {
                    "id": repo.removeprefix("datasets/"),
                    "sha": sha,
                    "siblings": siblings,
                    "private": self.server.private.get(repo, False),
                },
            )
        if kind == "paths-info":
            wanted = json.loads(sent)["paths"] if sent.startswith("{") else parse_qs(sent)["paths"]
            return self.answer(200, [entries[name] for name in wanted if name in entries])
        if kind == "tree" and (not name or entries.get(name, {}).get("type") == "directory"):
            is_deep = "recursive=true" in url.query.lower()
            below = (
                n
                for n in entries
                if PurePosixPath(name) in list(PurePosixPath(n).parents)[: None if is_deep else 1]
            )
            return self.answer(200, [entries[name] for name in below])
        if kind == "tree" or name not in files:
            return self.answer(404, **{"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha})
        if self.command == "GET":
            self.server.fetched.add(name)
        return self.answer(
            200, files[name], **{"X-Repo-Commit": sha, "ETag": f'"{entries[name]["oid"]}"'}
        )

    def write(self, path, sent):
        server = self.server
        if self.headers.get("Authorization") != f"Bearer {server.token}":
            return self.answer(401, {"error": "Invalid username or password."})
        if path.endswith("/validate-yaml"):
            return self.answer(200, {})
        if path.endswith("/create"):
            asked = json.loads(sent)
            repo = f"{asked['organization'] or 'me'}/{asked['name']}"
            if is_new := repo not in server.repos:
                server.commit(repo, {".gitattributes": ""})
                server.private[repo] = asked.get("private") or asked.get("visibility") == "private"
            return self.answer(200 if is_new else 409, {"url": f"{server.address}/{repo}"})
        if path.endswith("/preupload/main"):
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            return self.answer(200, {"files": [f | plain for f in json.loads(sent)["files"]]})
        repo = path.removeprefix("/api/models/").removesuffix("/commit/main")
        files = dict(server.repos[repo]["main"][1])
        for line in map(json.loads, sent.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        sha = server.commit(repo, files)
        return self.answer(
            200, {"commitOid": sha, "commitUrl": f"{server.address}/{repo}/commit/{sha}"}
        )

    do_HEAD = do_POST = do_GET  # noqa: N815

    def answer(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            status, body = 206, body[int(asked[1]) : int(asked[2] or len(body)) + 1]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _entries(files):
    entries = {}
    for name, data in files.items():
        oid = hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()
        entries[name] = {"type": "file", "path": name, "size": len(data), "oid": oid}
        for folder in map(str, list(PurePosixPath(name).parents)[:-1]):
            entries[folder] = {"type": "directory", "path": folder, "size": 0, "oid": "0" * 40}
    return entries
