"""The table of commands. It drives dispatch, `--help`, and the errors for other commands' keys.

Functions are given by name and not imported, so that a mistyped key is reported without loading
JAX.
"""

import dataclasses
from collections.abc import Callable

from maxtext.configs import post_training_keys, schema, short_form, teacher
from maxtext.configs.rules import Stage
from maxtext.configs.schema import Config
from maxtext.keys import Keys


@dataclasses.dataclass(frozen=True)
class Command:
    """A command that takes a config.

    Attributes:
      name: The name that the user types.
      summary: Its line in `--help`.
      function: The function that runs it, as "module:name". It takes an `Invocation`.
      keys: The groups of keys that it takes, beyond those that all commands do. When another
        command refuses such a key, its message names the first row that has the group.
      advice: The end of that message.
      job: The training command whose job it works on; empty for any job.
      names_job: Whether its first argument may name that command, as in `maxtext plan sft`.
      stage: How far it gets towards training, which decides the rules that apply to its keys.
      generates: Whether it takes the keys of generation. It reports any unused ones itself.
      always_reads: Keys that it always uses, even where a training run would not.
    """

    name: str
    summary: str
    function: str
    keys: tuple[type[Keys], ...] = ()
    advice: str = "run that, or remove the key"
    job: str = ""
    names_job: bool = False
    stage: Stage = Stage.MODEL
    generates: bool = False
    always_reads: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trainer(Command):
    """A command that trains.

    Attributes:
      definition: Its `JobDefinition`, as "module:name".
      is_meant_by: Returns whether a config describes this job. Commands that work on any job use it
        to choose one, and the last row that matches wins.
      base_file: The packaged file with the job's defaults, which override those of base.yml.
      default_arguments: The arguments to use if the user gives none.
    """

    function: str = "maxtext.jobs.train:train"
    stage: Stage = Stage.RUN
    definition: str
    is_meant_by: Callable[[Config], bool]
    base_file: str = ""
    default_arguments: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Tool:
    """A command that takes no config. Its function parses the arguments, including --help."""

    name: str
    summary: str
    function: str


_ROWS: list[Command | Tool] = [
    Trainer(
        "train",
        "Pre-train a model, or resume. With no arguments: a small demo.",
        definition="maxtext.jobs.pretrain:Pretraining",
        is_meant_by=lambda config: True,
        default_arguments=("demo.yml",),
    ),
    Trainer(
        "sft",
        "Fine-tune a model on conversations, or on trees of tokens.",
        definition="maxtext.jobs.sft:SupervisedFineTuning",
        is_meant_by=lambda config: config.use_sft,
        base_file=short_form.SFT_FILE,
        keys=(schema.FineTuning,),
        advice="run that, with the same arguments",
    ),
    Trainer(
        "distill",
        "Train a student on a teacher's predictions.",
        definition="maxtext.jobs.distill:KnowledgeDistillation",
        is_meant_by=teacher.has_teacher,
        base_file=teacher.BASE_FILE,
        keys=(schema.FineTuning, schema.Distilling),
    ),
    Trainer(
        "dpo",
        "Tune a model on pairs of a better and a worse answer: DPO, IPO or ORPO.",
        definition="maxtext.jobs.dpo:PreferenceTuning",
        is_meant_by=lambda config: config.use_dpo,
        base_file=short_form.DPO_FILE,
        keys=post_training_keys.OF_DPO,
    ),
    Trainer(
        "rl",
        "Train a model on rewards for its own completions: GRPO and its variants.",
        definition="maxtext.jobs.rl:ReinforcementLearning",
        is_meant_by=lambda config: config.use_grpo,
        base_file=short_form.RL_FILE,
        keys=post_training_keys.OF_RL,
        generates=True,
    ),
    Command(
        "teacher-logits",
        "Store a teacher's top logits, for `distill` without the teacher.",
        "maxtext.commands.teacher_logits:write_logits",
        job="distill",
    ),
    Command(
        "export",
        "Write a model as a Hugging Face folder, a PEFT adapter or a GGUF file.",
        "maxtext.commands.export:export",
        keys=(schema.Exporting,),
    ),
    Command(
        "score",
        "Give each token of a JSON Lines file its log-probability.",
        "maxtext.commands.score:score",
        keys=(schema.Scoring,),
        advice="to train on a file, try train_files",
    ),
    Command(
        "generate",
        "Continue a prompt or answer a user's turn, or do so for each row of a file.",
        "maxtext.commands.generate:generate",
        keys=(schema.Scoring,),
        generates=True,
    ),
    Command(
        "chat",
        "Talk to a model.",
        "maxtext.commands.chat:chat",
        generates=True,
    ),
    Command(
        "eval",
        "Measure a model: its loss on files, or its scores on lm-eval's tasks.",
        "maxtext.commands.evaluate:evaluate",
        keys=(schema.Scoring, schema.Tasks),
        generates=True,
        always_reads=("eval_steps", "eval_per_device_batch_size"),
    ),
    # These three follow use_sft, whichever job they name.
    Command(
        "prepare",
        "Tokenise a job's data ahead of time.",
        "maxtext.commands.prepare:prepare",
        keys=(schema.FineTuning,),
        names_job=True,
        stage=Stage.DATA,
    ),
    Command(
        "inspect",
        "Show what a job's data looks like as rows.",
        "maxtext.commands.inspect:inspect",
        keys=(schema.FineTuning,),
        names_job=True,
        stage=Stage.DATA,
    ),
    Command(
        "plan",
        "Compile a job's step for any hardware, and say whether it fits.",
        "maxtext.commands.plan:plan",
        keys=(schema.FineTuning,),
        names_job=True,
        stage=Stage.STEP,
    ),
    Tool(
        "check",
        "Say whether a job would take its arguments, and list every obstacle.",
        "maxtext.cli.check:main",
    ),
    Tool(
        "doctor",
        "Qualify this machine: its kernels, its speed, and a save and a resume.",
        "maxtext.cli.doctor:main",
    ),
    Tool(
        "launch",
        "Run one of those above as several processes on this machine.",
        "maxtext.cli.launch:main",
    ),
    Tool("cache", "List the token caches, or remove some.", "maxtext.cli.cache:main"),
    Tool("report", "Write an HTML page about one run, or several.", "maxtext.cli.report:main"),
    Tool(
        "smoke",
        "Run MaxText's 26 smoke cases here, and write a page of the results.",
        "maxtext.cli.smoke:main",
    ),
]
COMMANDS = {row.name: row for row in _ROWS}


def with_config() -> dict[str, Command]:
    """Returns the commands that take a config, by name."""
    return {name: row for name, row in COMMANDS.items() if isinstance(row, Command)}


def trainers() -> dict[str, Trainer]:
    """Returns the commands that train, by name."""
    return {name: row for name, row in COMMANDS.items() if isinstance(row, Trainer)}
