"""What the view costs a cell, in a real kernel: `python -m benchmarks.view [RERUNS]`.

For each cell it prints the time that showing the view took, at the first run and as the median of
the re-runs, the bytes that the notebook would save, and the kernel's growth over the re-runs.
"""

import json
import statistics
import sys
from typing import Any

import psutil
from jupyter_client.manager import start_new_kernel

SETUP = """\
%load_ext arrkernel
import gc, time, numpy as np, arrgpu.output
x = np.random.default_rng(0).random((64, 300), dtype=np.float32)
costs, show = [], arrgpu.output.show_report
def timed(*arguments):
    if not costs:
        gc.collect()  # The compiler has put this off, and it would fall due here.
    start = time.thread_time()
    show(*arguments)
    costs.append(time.thread_time() - start)
arrgpu.output.show_report = timed"""
SOFTMAX = "e = np.exp(x - x.max(axis=1, keepdims=True))\ny = e / e.sum(axis=1, keepdims=True)"
CELLS = {
    "softmax, cpu": f"--target cpu\n{SOFTMAX}",
    "softmax, sim": f"--target sim\n{SOFTMAX}",
    "1,000 launches": "--target cpu\nfor n in range(1000):\n    y = x[0] * n\n    str(n)",
    "200 lines": "--target cpu\ny = x[0]\n" + "y = np.tanh(y - y.mean())\n" * 199,
}


def outputs(client: Any, code: str) -> list[Any]:
    messages: list[Any] = []
    reply = client.execute_interactive(code, output_hook=messages.append, store_history=False)
    assert reply["content"]["status"] == "ok", reply["content"]
    kinds = ("display_data", "execute_result")
    return [each["content"]["data"] for each in messages if each["msg_type"] in kinds]


def main(reruns: int) -> None:
    print(f"{'cell':16}{'first':>10}{'again':>10}{'saved':>10}{'growth':>10}")
    for name, cell in CELLS.items():
        manager, client = start_new_kernel()
        try:
            outputs(client, SETUP)
            kernel, sizes = psutil.Process(manager.provisioner.pid), []
            for _ in range(reruns + 1):
                saved = len(
                    json.dumps(outputs(client, f"%%arrgpu {cell}"), ensure_ascii=False).encode()
                )
                sizes.append(kernel.memory_info().rss)
            first, *again = json.loads(outputs(client, "str(costs)")[0]["text/plain"][1:-1])
        finally:
            client.stop_channels()
            manager.shutdown_kernel()
        growth = (sizes[-1] - sizes[reruns // 10]) / 1e6
        times = f"{first * 1e3:7.1f} ms{statistics.median(again) * 1e3:7.1f} ms"
        print(f"{name:16}{times}{saved / 1e3:7.1f} kB{growth:7.1f} MB")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
