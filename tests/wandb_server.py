"""A stand-in on loopback for a W&B server, which keeps what the real client has told it."""

import gzip
import http.server
import json
import threading


class Server(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = {}
        self.is_up = threading.Event()
        self.is_up.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_):
        """Clients get killed."""

    def query(self, query, given):
        if "upsertBucket" in query:
            run = self.runs.setdefault(given["name"], {"summary": {}, "exits": [], "config": "{}"})
            run.update({name: value for name, value in given.items() if value is not None})
            project = {"name": run.get("project", "uncategorized"), "entity": {"name": "team"}}
            bucket = {"id": run["name"], "name": run["name"], "project": project}
            return {"upsertBucket": {"bucket": bucket}}
        if "RunResumeStatus" in query and (run := self.runs.get(given["name"])):
            bucket = {"name": run["name"], "config": run["config"], "wandbConfig": '{"t": 1}'}
            bucket |= {"summaryMetrics": json.dumps(run["summary"])}
            bucket |= dict.fromkeys(("historyTail", "eventsTail"), "[]")
            bucket |= dict.fromkeys(("logLineCount", "historyLineCount", "eventsLineCount"), 0)
            return {"model": {"bucket": bucket}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in given["files"]]
            return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}
        return {"viewer": {"id": "user", "entity": "team"}} if "viewer" in query else {}

    def stream(self, run, news):
        if summary := news.get("files", {}).get("wandb-summary.json"):
            run["summary"] = json.loads(summary["content"][-1])
        if news.get("complete"):
            run["exits"].append(news["exitcode"])


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body, answer = self.rfile.read(int(self.headers.get("Content-Length", 0))), {}
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        self.server.is_up.wait()
        if self.path == "/graphql":
            asked = json.loads(body)
            answer = {"data": self.server.query(asked["query"], asked.get("variables"))}
        elif self.path.endswith("/file_stream"):
            self.server.stream(self.server.runs[self.path.split("/")[-2]], json.loads(body))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_PUT = do_POST

    def log_message(self, *_):
        pass
