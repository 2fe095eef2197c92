"""Reads what a Hugging Face folder says about its model, beside the weights."""

from typing import TYPE_CHECKING, Any

from maxtext.checkpoints.huggingface.folder import Folder
from maxtext.data.text.tokenizer_folder import SIDE_FILES
from maxtext.errors import UserError
from maxtext.models import families

if TYPE_CHECKING:
    from maxtext.models.family import HuggingFaceFormat

Keys = dict[str, Any]
UNDONE_BY_BFLOAT16 = "bfloat16_undoes_training"  # Our own setting, which an export may write.


def architecture(folder: Folder) -> tuple["HuggingFaceFormat", Keys]:
    """Returns the format of the folder's family, and the architecture keys of its config.json."""
    from maxtext.models.family import require_one_of  # Loads JAX, as the families do.

    formats = {name: families.get(name).huggingface for name in families.names()}
    by_type = {layout.model_type: (name, layout) for name, layout in formats.items() if layout}
    # Null means the default, except for a window, where it means none.
    written = folder.read_json("config.json").items()
    settings = {name: value for name, value in written if value is not None or "window" in name}
    try:
        require_one_of("model_type", settings["model_type"], by_type)
        family, layout = by_type[settings["model_type"]]
        names = settings.get("architectures", [])
        for name in names if isinstance(names, list) else [names]:
            require_one_of("architectures", name, [layout.class_name])
        return layout, layout.read_settings(settings) | {"decoder_block": family}
    except KeyError as error:
        raise UserError(f"{folder.name}/config.json lacks {error}") from None
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise UserError(f"{folder.name}/config.json: {error}") from None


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


def origin(folder: Folder) -> Keys:
    """Returns what a run keeps of the model that it started from, for export and generation."""
    theirs = folder.read_json("config.json")
    tokens = {k: theirs[k] for k in ("bos_token_id", "eos_token_id", "pad_token_id") if k in theirs}
    return {
        "dtype": theirs.get("dtype") or theirs.get("torch_dtype"),
        "max_position_embeddings": theirs.get("max_position_embeddings"),
        "generation_config": tokens | folder.read_json("generation_config.json"),
    }
