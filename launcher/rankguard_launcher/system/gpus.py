"""The GPUs that this process may use, as CUDA would number them. No context is made."""

import os


def visible() -> list[str]:
    """The PCI address of each, or none where there is no NVML."""
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception:  # its errors have no common base until it is loaded
        return []
    by_name = {}
    try:
        for index in range(pynvml.nvmlDeviceGetCount()):
            device = pynvml.nvmlDeviceGetHandleByIndex(index)
            address = os.fsdecode(pynvml.nvmlDeviceGetPciInfo(device).busId).lower()[-12:]
            by_name[str(index), os.fsdecode(pynvml.nvmlDeviceGetUUID(device))] = address
        pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return []
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(by_name.values())
    chosen = []
    for word in map(str.strip, listed.split(",")):
        named = (a for (n, uuid), a in by_name.items() if word == n or uuid.startswith(word or "?"))
        address = next(named, "")
        if not address and not word.startswith("MIG-"):  # CUDA stops at one that it does not know
            break
        chosen.append(address)
    return chosen
