import threading
import time
from concurrent.futures import ThreadPoolExecutor

threading.Thread(target=time.sleep, args=(1000,), daemon=True).start()
ThreadPoolExecutor().submit(lambda: (time.sleep(0.3), print("saved")))
