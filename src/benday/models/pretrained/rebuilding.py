"""The same weights and adapters under another of the architecture's heads."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from benday.formats.onnx.document import Document
from benday.formats.pretrained import Pretrained
from benday.ir.arrays import read_only
from benday.models.lora import Factors, adapter_names, factors_of, with_factors
from benday.models.pretrained.architecture import Architecture
from benday.models.pretrained.building import architecture_of, build
from benday.models.pretrained.weights import Weights
from benday.models.quantizing import Quantized, put_in_blocks, quantized_weights, table_names
from benday.models.token_rows import TokenRows, attach_token_rows, token_row_names, token_rows_of

#: The weights of the layer that has an output for each label, in any class.
LABEL_LAYER = re.compile(r"(classifier(\.1)?|score|fc|(classifier|classification_head)\.out_proj)\.(weight|bias)")


def _key_of(document: Document) -> Callable[[str], str]:
    assert document.pretrained is not None
    architecture = architecture_of(document.pretrained.config)
    return Weights({}, architecture.prefix, architecture.renamings, None).key


def weight_named(name: str, document: Document) -> str | None:
    """Return what this document calls a weight that may be named as under another head, if it has that."""
    key = _key_of(document)
    return next((own for own in document.roles if key(own) == key(name)), None)


def renamed(factors: Iterable[Factors], document: Document) -> list[Factors]:
    """With the names that their modules have in this document, if it has them."""
    key = _key_of(document)
    names = {key(name): name for own, role in document.roles.items() for name in (own, *role.aliases)}
    return [
        each._replace(module=names.get(key(f"{each.module}.weight"), each.module).removesuffix(".weight"))
        for each in factors
    ]


def rebuilt(
    document: Document, wanted: Pretrained, seed: int | None, keeps_labels: bool, form: type[Architecture] | None = None
) -> Document:
    """With the config and the kind of head that are `wanted`. What that lacks is drawn."""
    adapters = adapter_names(document)

    def stays(name: str) -> bool:
        return name not in adapters and (keeps_labels or not LABEL_LAYER.fullmatch(name))

    weights = quantized_weights(document)
    tables = {*table_names(document), *token_row_names(document).values()}
    arrays = {**wanted.spare, **wanted.kept, **document.arrays} | {
        name: each.stand_in for name, each in weights.items()
    }
    arrays = {name: array for name, array in arrays.items() if stays(name) and name not in tables}
    found = replace(build(wanted, arrays, seed, form), path=document.path)
    found = _with_adapters(found, document, stays) if adapters else found
    if weights:
        _quantize_again(found, {name: each for name, each in weights.items() if stays(name)})
    for rows in token_rows_of(document, document.arrays.__getitem__):
        if table := weight_named(rows.table, found):
            attach_token_rows(found, TokenRows(table, rows.tokens, rows.changes))
    return found


def _quantize_again(document: Document, weights: Mapping[str, Quantized]) -> None:
    """It was built from their stand-ins. One that is now a part of the head, and so may train, is decoded."""
    assert document.pretrained is not None
    source, key = document.pretrained, _key_of(document)
    by_key = {key(name): each for name, each in weights.items()}
    own = {name: by_key[key(name)] for name in document.arrays if key(name) in by_key}
    document.arrays |= {name: read_only(own.pop(name).decoded()) for name in source.head if name in own}
    document.pretrained = replace(
        source, spare={name: each for name, each in source.spare.items() if name not in by_key}
    )
    put_in_blocks(document, own)


def _with_adapters(found: Document, document: Document, stays: Callable[[str], bool]) -> Document:
    assert found.pretrained is not None
    names = {name for own, role in found.roles.items() for name in (own, *role.aliases)}
    factors = renamed(factors_of(document, document.arrays.__getitem__), found)
    factors = [each for each in factors if f"{each.module}.weight" in names and stays(f"{each.module}.weight")]
    trained = (*found.pretrained.changed, *(found.pretrained.head if found.pretrained.label_layer else ()))
    return with_factors(found, factors, trained, found.pretrained.adapter_dropout)
