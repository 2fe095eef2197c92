"""Takes fine-tuning rows through a job's whole data path, and spells out what is trained on."""

import itertools

from maxtext.configs import loader
from maxtext.jobs.corpus import Examples
from maxtext.jobs.setup import Setup
from tests import helpers
from tests import huggingface as hf
from tests.kernels.forests import path_to

# It writes tools and calls, and like Qwen2.5's it skips any role that it does not know.
WITH_TOOLS = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}"
    "{{ m.role[0] }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}"
    "{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def keys(data, *arguments):
    return [
        *(*helpers.TINY, "dataset_type=files", f"train_files={data}", "max_target_length=200"),
        *("enable_data_shuffling=False", f"chat_template={hf.SHORT}", *arguments),
    ]


def template(source):
    return f"chat_template={source}"


class Reader:
    """A call gives each example's paths from root to leaf, with what is trained on in brackets.

    Afterwards `forests`, `tokenizer`, `counts` and `notes` are those of that call.
    """

    def __init__(self, folder):
        self.folder, self._numbers = folder, itertools.count()

    def __call__(self, rows, *arguments):
        data = hf.write_rows(self.folder / "a.jsonl", rows) if isinstance(rows, list) else rows
        cache = f"data_cache_dir={self.folder}/cache_{next(self._numbers)}"
        setup = Setup(
            loader.load(keys(data, cache, *arguments), beneath="post_train/sft.yml").config
        )
        ((_, packed),) = Examples(setup, "train").open(timeout_seconds=60)
        self.tokenizer, self.counts = setup.tokenizer, packed.counts
        self.notes = {note.label: note.times for note in packed.notes}
        self.forests = [item for index in range(packed.count) for item in packed.row(index)]
        return [path for item in self.forests for path in self._paths(item)]

    def _paths(self, item):
        for leaf in sorted(set(range(len(item.tokens))) - set(item.parents.tolist())):
            steps = path_to(item.parents, leaf)
            runs = itertools.groupby(steps, lambda i: item.weights[i] > 0)
            yield "".join(self._run(item.tokens[list(run)], trained) for trained, run in runs)

    def _run(self, tokens, is_trained):
        text = self.tokenizer.show(tokens.tolist())
        return f"[{text}]" if is_trained else text
