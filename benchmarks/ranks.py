"""An image fit on one rank and on two, each of one thread."""

import json
import os
import subprocess
import sys
import time

from harness import Section, main

import pyrocrl as crl


def fit(seed: int) -> None:
    train, test = crl.datasets.make_balls(11_000, random_state=seed).split(1000)
    start = time.perf_counter()
    model = crl.Interventional(4, decoder="conv", progress=False, random_state=seed).fit(train.X, train.env)
    seconds = time.perf_counter() - start
    if os.environ["RANK"] == "0":
        found = model.transform(test.X)
        left = (model.inverse_transform(found) - test.X).var() / test.X.var(0).mean()
        print(json.dumps({"seconds": seconds, "mcc": crl.metrics.mcc(test.Z, found), "unexplained": float(left)}))


def images(seed: int) -> dict:
    figures = {}
    for count in (1, 2):
        local = [f"--nproc-per-node={count}", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
        command = [sys.executable, "-m", "torch.distributed.run", *local, "--local-addr=127.0.0.1", __file__, str(seed)]
        loopback = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        output = subprocess.check_output(command, env=os.environ | loopback, text=True)
        figures |= {f"{name}_{count}": value for name, value in json.loads(output.splitlines()[-1]).items()}
    return {**figures, "ratio": figures["seconds_1"] / figures["seconds_2"]}


if __name__ == "__main__":
    if "TORCHELASTIC_RUN_ID" in os.environ:
        fit(int(sys.argv[1]))
    else:
        main("ranks", {"images": Section(images, num_seeds=2)})
