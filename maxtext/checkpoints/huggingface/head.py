"""Tells a head of its own from a copy of the embedding, in a model whose config.json ties them.

Some tools store a tied head twice. Others train the two apart, and leave the setting as it was;
transformers then keeps both.
"""

import functools

from maxtext.checkpoints.huggingface import ranges, tensors
from maxtext.checkpoints.huggingface.folder import INDEX, Folder
from maxtext.errors import UserError
from maxtext.models import params
from maxtext.models.family import HuggingFaceFormat


def has_own_head(folder: Folder, layout: HuggingFaceFormat) -> bool:
    """Returns whether the files hold a head that differs from the embedding in any element.

    It is False for files that are missing or damaged: loading the weights says what is wrong.
    """
    try:
        header = functools.cache(ranges.read_header)
        names = folder.read_json(INDEX).get("weight_map") or header(_file(folder, ""))
        chosen = tensors.prefixes(layout, names)
        head, table = (
            tensors.renamed(tensors.usual_name(layout, own), chosen)
            for own in (params.HEAD, params.EMBEDDING)
        )
        one, other = (header(_file(folder, own))[own] for own in (head, table))
        return not ranges.are_equal(one, other)
    except (UserError, OSError, KeyError, ValueError, TypeError, IndexError, AttributeError):
        return False


def _file(folder: Folder, tensor: str) -> str:
    """Returns the path of the file that would hold a tensor. Raises KeyError if there is none."""
    if not (path := folder.weights_file(tensor)):
        raise KeyError(tensor)
    return path
