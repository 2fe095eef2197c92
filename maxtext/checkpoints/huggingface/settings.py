"""Reads what a Hugging Face folder says about its model, beside the weights."""

import dataclasses
import re
from typing import TYPE_CHECKING, Any

from maxtext.checkpoints.huggingface.folder import Folder
from maxtext.data.text.tokenizer_folder import SIDE_FILES
from maxtext.errors import UserError, shorten
from maxtext.models import families

if TYPE_CHECKING:
    from maxtext.checkpoints.huggingface.quantized import Scheme
    from maxtext.models.family import HuggingFaceFormat, Settings

Keys = dict[str, Any]
UNDONE_BY_BFLOAT16 = "bfloat16_undoes_training"  # Our own setting, which an export may write.
# What a model with a text_config says of the whole of itself, beside that.
_OF_THE_WHOLE = "model_type", "architectures", "tie_word_embeddings", "quantization_config"


@dataclasses.dataclass(frozen=True)
class Description:
    """What a config.json says.

    Attributes:
      layout: the format of its family.
      settings: those of the text model, as that format was given them.
      keys: the architecture keys.
      quantization: of the stored weights.
    """

    layout: "HuggingFaceFormat"
    settings: "Settings"
    keys: Keys
    quantization: "Scheme"


def describe(folder: Folder) -> Description:
    """Returns what the folder's config.json says. Raises UserError if we cannot run that model."""
    from maxtext.checkpoints.huggingface import quantized  # These load JAX, as the families do.
    from maxtext.models.family import require_one_of

    by_type = {
        model_type: (name, layout)
        for name in families.names()
        if (layout := families.get(name).huggingface)
        for model_type in (layout.model_type, *layout.other_types)
    }
    written = folder.read_json("config.json")
    try:
        require_one_of("model_type", written["model_type"], by_type)
        family, layout = by_type[written["model_type"]]
        settings = {
            name: value
            for name, value in {**layout.defaults, **_of_the_text_model(written)}.items()
            if value is not None or name in layout.nullable
        }
        names = settings.get("architectures", [])
        for name in names if isinstance(names, list) else [names]:
            require_one_of("architectures", name, [layout.class_name, *layout.other_classes])
        scheme = quantized.scheme(settings.pop("quantization_config", None))
        keys = layout.read_settings(settings) | {"decoder_block": family}
        return Description(layout, settings, keys, scheme)
    except KeyError as error:
        raise UserError(f"{folder.name}/config.json lacks {error}") from None
    except (ValueError, TypeError, AttributeError, ZeroDivisionError, OverflowError) as error:
        raise UserError(f"{folder.name}/config.json: {error}") from None


def _of_the_text_model(written: "Settings") -> "Settings":
    """Returns the settings. A model that also takes images has those for text in text_config."""
    if (text := written.get("text_config")) is None:
        return written
    if not isinstance(text, dict):
        raise ValueError(f"text_config={shorten(text)} must be an object")
    return text | {name: written[name] for name in _OF_THE_WHOLE if written.get(name) is not None}


def tokenizer(folder: Folder) -> Keys:
    """Returns the keys of the folder's tokenizer. They are empty if it has none."""
    if not (model := folder.read_json("tokenizer.json")):
        if not (path := folder.find("tokenizer.model")):
            return {}
        for name in SIDE_FILES:  # From the hub, they are downloaded to where the model lies.
            folder.find(name)
        return {"tokenizer_type": "sentencepiece", "tokenizer_path": path}
    # As transformers does: a beginning token is added only if the tokenizer itself adds one.
    adds_first = "'single': [{'SpecialToken'" in str(model.get("post_processor"))
    return {"tokenizer_type": "huggingface", "tokenizer_path": folder.name, "add_bos": adds_first}


def origin(folder: Folder, model: Description) -> Keys:
    """Returns what a run keeps of the model that it started from, for export and generation."""
    written = folder.read_json("config.json")
    theirs = written.get("text_config") or {}
    theirs |= {name: x for name, x in written.items() if x is not None or name not in theirs}
    tokens = {k: theirs[k] for k in ("bos_token_id", "eos_token_id", "pad_token_id") if k in theirs}
    return {
        "dtype": theirs.get("dtype") or theirs.get("torch_dtype"),
        "max_position_embeddings": model.settings.get(model.layout.positions_setting),
        "generation_config": tokens | folder.read_json("generation_config.json"),
    } | _place_on_hub(folder)


def _place_on_hub(folder: Folder) -> Keys:
    """Returns the model's name and commit under "hub", as the hub's cache spells its folder."""
    path = folder.find("config.json") or ""
    cached = re.search(r"/models--([^/]+)/snapshots/([0-9a-f]{40})/config\.json$", path)
    if not (cached or folder.on_hub):
        return {}
    name = folder.name if folder.on_hub or not cached else cached[1].replace("--", "/")
    return {"hub": {"name": name, "revision": cached and cached[2]}}
