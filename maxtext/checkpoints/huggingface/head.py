"""Tells a head of its own from a copy of the embedding, in a model whose config.json ties them.

Some tools store a tied head twice. Others train the two apart, and leave the setting as it was;
transformers then keeps both.
"""

from maxtext.checkpoints.huggingface import ranges
from maxtext.checkpoints.huggingface.folder import Folder
from maxtext.errors import UserError
from maxtext.models import params
from maxtext.models.family import HuggingFaceFormat


def has_own_head(folder: Folder, layout: HuggingFaceFormat) -> bool:
    """Returns whether the files hold a head that differs from the embedding in any element.

    It is False for files that are missing or damaged: loading the weights says what is wrong.
    """
    try:
        head = _locate(folder, layout.tensors[params.HEAD])
        table = _locate(folder, layout.tensors[params.EMBEDDING])
        return not ranges.are_equal(head, table)
    except (UserError, OSError, KeyError, ValueError, TypeError, IndexError):
        return False


def _locate(folder: Folder, name: str) -> ranges.StoredTensor:
    """Returns where a tensor lies. Raises KeyError if there is none of that name."""
    if not (path := folder.weights_file(name)):
        raise KeyError(name)
    return ranges.read_header(path)[name]
