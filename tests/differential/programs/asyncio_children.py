import asyncio
import os
import signal
import sys


async def main():
    woken = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, woken.set)
    source = f"import os; os.kill({os.getpid()}, 15); raise SystemExit(7)"
    child = await asyncio.create_subprocess_exec(sys.executable, "-c", source)
    await woken.wait()
    print(await child.wait())


asyncio.run(main())
