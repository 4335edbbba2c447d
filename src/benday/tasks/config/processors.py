"""How a model's texts and images are prepared, from its own files and the user's arguments."""

from dataclasses import replace

from benday.base.errors import InputError
from benday.base.files import PathLike
from benday.base.options import option
from benday.data.collation.text_inputs import TextInputs
from benday.data.processors.image import ImageSettings
from benday.data.processors.image_configs import Processing, from_timm, from_transformers
from benday.data.processors.text import TextSettings
from benday.formats.vocabularies import lowering_case
from benday.models.model import Model
from benday.models.pretrained.sentences import TRANSFORMER_SETTINGS
from benday.models.pretrained.tokenizer_reading import target_tokenizer_in, tokenizer_in, tokenizer_settings_in
from benday.tasks.config.model_files import settings_beside, tokenizer_files
from benday.tasks.config.model_tasks import embeds_images_and_texts
from benday.tasks.config.task_config import earlier_tuning

NO_LIMIT = 2**62  # transformers writes 1e30 for a tokenizer that has none


def _image_processing(model: Model) -> Processing:
    places = (
        ("processor_config.json", "image_processor"),
        ("preprocessor_config.json", None),
        ("config.json", "pretrained_cfg"),
    )
    for name, key in places:
        content = settings_beside(model, name)
        if "architecture" in content:  # timm's older configs have those settings at the top
            content = {"pretrained_cfg": content} | content
        if given := content.get(key) if key else content:
            try:
                return (from_timm if key == "pretrained_cfg" else from_transformers)(given)
            except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
                raise InputError(
                    f"Benday does not understand these image settings of the model's {name}: {error}. Prepare the "
                    "pixels with the model's own processor and give a .npz file, or take those settings out."
                ) from error
    return from_transformers({"size": model.head_kind and settings_beside(model, "config.json").get("image_size")})


def image_settings(model: Model, side: int | None) -> ImageSettings:
    inputs = {"pixel_values": model.inputs["pixel_values"]} if embeds_images_and_texts(model) else model.inputs
    try:
        return ImageSettings.of(inputs, _image_processing(model), side)
    except (ValueError, TypeError, ArithmeticError) as error:
        raise InputError(f"The image settings beside the model are not understood ({error}). Fix them.") from error


def longest_text(model: Model) -> int | None:
    """Return the most tokens that the model has positions for, or None if nothing says."""
    own_limit = settings_beside(model, "tokenizer_config.json").get("model_max_length")
    tuning = earlier_tuning(model, None)
    if own_limit == tuning.max_length:  # it only says where the last tuning cut its texts
        own_limit = tuning.model_max_length
    limits = [own_limit, model.max_positions]
    return min(
        (int(limit) for limit in limits if isinstance(limit, int | float) and 1 <= limit < NO_LIMIT), default=None
    )


def tuned_columns(model: Model, stored: TextSettings | None) -> list[str] | None:
    """Return the one or two columns of text that the model was tuned on, or None if it was not tuned on text."""
    return earlier_tuning(model, stored).text_columns


def text_settings(
    model: Model, stored: TextSettings | None, tokenizer: PathLike | None, max_length: int | None, usual: int
) -> TextSettings:
    """Build the model's text settings.

    The arguments win over what an earlier tuning stored, and that over the files beside the model.
    """
    fixed = TextInputs(model.inputs).fixed_length

    limit = fixed or longest_text(model)
    if max_length and limit and (max_length > limit or (fixed and max_length != fixed)):
        raise InputError(
            f"The model takes {'exactly' if fixed else 'at most'} {limit} tokens. Change {option('max_length')}."
        )
    of_sentences = settings_beside(model, TRANSFORMER_SETTINGS)
    # Newer versions of sentence-transformers keep the length with the tokenizer.
    sentence_length = of_sentences.get("max_seq_length") or (limit if of_sentences else None)
    if sentence_length is not None and (not isinstance(sentence_length, int) or sentence_length < 1):
        raise InputError(f"{TRANSFORMER_SETTINGS} has max_seq_length = {sentence_length!r:.50}. Give a whole number.")
    usual = earlier_tuning(model, stored).max_length or sentence_length or usual
    length = fixed or max_length or min(usual, limit or usual)
    if stored and not tokenizer:
        return replace(stored, max_length=length)
    config = settings_beside(model, "config.json")
    files = tokenizer_files(model, tokenizer)
    tokenizer_json = tokenizer_in(files, config)
    tokenizer_json = lowering_case(tokenizer_json) if of_sentences.get("do_lower_case") else tokenizer_json
    settings = TextSettings(tokenizer_json, length, *tuned_columns(model, stored) or ())
    settings.target_tokenizer = target_tokenizer_in(files, tokenizer_json)
    return settings.following(tokenizer_settings_in(files), config)
