"""lm-eval's own `hf` model in float32, for lm_eval_tasks.py. It runs in PyTorch's interpreter.

    lm_eval_peer.py MODEL FOLDER TASK OUTPUT BATCH_SIZE [QUESTIONS MORE_BATCH_SIZES...]

For each batch size, it does what the command `lm_eval` does. It writes the seconds of the requests,
the accuracy and the log-likelihoods.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager


class Timed(HFLM):
    """Times the requests, which include tokenising."""

    seconds = 0.0

    def loglikelihood(self, requests: Any, disable_tqdm: bool = True) -> Any:
        started = time.perf_counter()
        results = super().loglikelihood(requests, disable_tqdm)
        self.seconds = time.perf_counter() - started
        return results


def main(model: str, folder: str, task: str, output: str, first: str, *search: str) -> None:
    limit, sizes = int(search[0]) if search else None, [first, *search[1:]]
    manager = TaskManager(include_path=folder, include_defaults=not search)
    peer, found = Timed(model, dtype="float32", device="cpu"), {}
    for size in map(int, sizes):
        peer.batch_size_per_gpu = size
        results = lm_eval.simple_evaluate(peer, tasks=[task], limit=limit, task_manager=manager)
        found[size] = {
            "seconds": peer.seconds,
            "accuracy": results["results"][task]["acc,none"],
            "logprobs": [[x for x, _ in own["filtered_resps"]] for own in results["samples"][task]],
        }
    Path(output).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
