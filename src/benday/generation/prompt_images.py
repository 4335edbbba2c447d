"""What a decoding step needs for prompts with images. Those are coded rows: see `data/collation/image_tokens.py`."""

from collections.abc import Sequence

import numpy as np

from benday.data.collation.image_tokens import AXIS_POSITIONS, IMAGE_FEATURES, IMAGE_OFFSETS, ImageCatalog
from benday.generation.image_encoder import ImageEncoder
from benday.generation.model_runner import Rows
from benday.ir.types import INT64, Array
from benday.models.model import Model
from benday.models.pretrained.calls import IDS, POSITIONS
from benday.models.pretrained.with_images import require_vision
from benday.runtime.machine import Machine


class PromptImages:
    """The images of a generator's prompts."""

    def __init__(self, model: Model, catalog: ImageCatalog, machine: Machine, exact: bool) -> None:
        self.catalog, self._encoder = catalog, ImageEncoder(model, catalog, machine, exact)
        #: How many tokens of an image must be read in one step, since they all see each other.
        self.block_length = require_vision(model).block_length or 0

    def plain(self, tokens: Sequence[int]) -> list[int]:
        return list(map(int, self.catalog.plain(np.array(tokens, INT64))))

    def step_inputs(self, batch: dict[str, Array], prompts: Rows) -> dict[str, Array]:
        """Return a step's inputs with those of its images. `prompts` has what each entry's sequence begins with."""
        catalog, coded = self.catalog, batch[IDS]
        features = self._encoder.features(catalog.numbers_in(coded), catalog.tiles)
        inputs = {
            IDS: catalog.plain(coded),
            IMAGE_OFFSETS: catalog.offsets(coded),
            IMAGE_FEATURES: catalog.features(coded, features, self._encoder.width),
        }
        if catalog.processor.has_axis_positions:
            inputs[AXIS_POSITIONS] = np.stack(list(map(self._axis_positions, prompts, batch[POSITIONS])))
        return batch | inputs

    def _axis_positions(self, prompt: Sequence[int], places: Array) -> Array:
        """Return the positions at those places of a sequence, which has only text after its prompt."""
        row = np.pad(np.array(prompt, INT64), (0, max(int(places.max()) + 1 - len(prompt), 0)))
        return np.asarray(self.catalog.axis_positions(row)[places])

    def end_of_chunk(self, tokens: Sequence[int], end: int) -> int:
        """Return up to where a step that ends at `end` has read the tokens rightly: not into a block that it splits."""
        if not self.block_length or end >= len(tokens):
            return end
        return end - max(int(self.catalog.offsets(np.array(tokens[end]))) - 1, 0)
