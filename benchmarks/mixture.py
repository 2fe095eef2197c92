"""A training step of a mixture of experts, beside a dense model's and transformers'.

The dense model has the mixture's active size: its MLP is as wide as the chosen experts together.
"""

import contextlib

from benchmarks import measure, train_step

EXPERTS, CHOSEN, ROWS, LENGTH = 32, 4, 4, 512
IMPLEMENTATIONS = "eager", "grouped_mm", "batched_mm"  # Of transformers' experts.


def main() -> None:
    parser = measure.parser(__doc__, shared=["rounds", "torch", "json"])
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument(
        "--implementations",
        nargs="*",
        default=IMPLEMENTATIONS[:2],
        choices=IMPLEMENTATIONS,
        help="transformers'. batched_mm copies the weights for each token, and needs over 70 GB",
    )
    options, peak = parser.parse_args(), measure.describe_machine()
    narrow = train_step.MODEL | {"mlp": train_step.MODEL["mlp"] // CHOSEN}
    dtype = f"dtype={options.dtype}"
    mixture = "decoder_block=mixtral", f"num_experts={EXPERTS}", f"num_experts_per_tok={CHOSEN}"
    timer, flops = train_step.our_step([*train_step.keys(ROWS, LENGTH, **narrow), *mixture, dtype])
    dense, _ = train_step.our_step([*train_step.keys(ROWS, LENGTH, **train_step.MODEL), dtype])
    timers = {"ours": timer, "Dense": dense}
    sizes = {"rows": ROWS, "length": LENGTH, "experts": EXPERTS, "chosen": CHOSEN} | narrow
    with contextlib.ExitStack() as peers:
        for name in options.implementations:
            torch = peers.enter_context(measure.TorchPeer(options.torch, "mixture"))
            for own in torch.timers(**sizes, dtype=options.dtype, implementation=name).values():
                timers[f"transformers, {name}"] = own
        seconds = measure.race(timers | peak, options.rounds)
    measure.print_table([{"Experts": f"{CHOSEN} of {EXPERTS}"} | measure.cells(seconds, flops)])
    print(f"The mixture takes {seconds['ours'] / seconds['Dense']:.2f} times the dense step.")
    measure.write_json(options.json, seconds)


if __name__ == "__main__":
    main()
