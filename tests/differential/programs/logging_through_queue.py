# ranks: 1
import atexit
import logging
import logging.handlers
import queue
import sys
import tempfile

records = queue.Queue()
listener = logging.handlers.QueueListener(records, logging.StreamHandler(sys.stdout))
listener.start()
atexit.register(listener.stop)
logging.basicConfig(handlers=[logging.handlers.QueueHandler(records)])
scratch = tempfile.NamedTemporaryFile()  # noqa: SIM115
for step in range(1000):
    logging.warning("step %d", step)
