"""The recorded text models, as the tests of sequence packing use them."""

import benday as bd
from benday.models.pretrained.registry import architecture_of
from support.checkpoints import main_output, recorded, write_recorded

PACKING = [
    name
    for name, case in recorded().items()
    if case["config"].keys().isdisjoint(("architecture", "text_config"))
    if architecture_of(case["config"]).defaults.keys().isdisjoint(("num_channels", "apply_spec_augment"))
]


def loss_for(model):
    if "logits" in model.outputs:
        return bd.CrossEntropy("logits", shift=model.pretrained.kind == "causal-lm")
    output, has_decoder = main_output(model), "decoder_input_ids" in model.inputs

    def mean_sine(model, batch):
        x = model(batch, outputs=output).sin()
        x = x[..., None] if output == "start_logits" else x
        return (x if has_decoder or x.ndim == 2 else x * batch["attention_mask"][..., None]).mean()

    return mean_sine


def without_dropout(folder, name, **settings):
    config = recorded()[name]["config"]
    keys = (key for key in {**architecture_of(config).defaults, **config} if "drop" in key)
    others = ("classifier_dropout", "hidden_dropout")
    return bd.load(write_recorded(folder, name, **dict.fromkeys((*keys, *others), 0.0), **settings))
