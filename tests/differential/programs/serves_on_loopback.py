# forms: local inside front
import http.server
import threading
import urllib.request

from mpi4py import MPI


class Page(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response_only(204)
        self.end_headers()


server = http.server.HTTPServer(("127.0.0.1", 0), Page)
threading.Thread(target=server.serve_forever, daemon=True).start()
port = MPI.COMM_WORLD.bcast(server.server_port)
client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
print(client.open(f"http://127.0.0.1:{port}").status)
MPI.COMM_WORLD.barrier()
