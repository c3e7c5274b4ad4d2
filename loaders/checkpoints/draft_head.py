"""A model's own head for multi-token prediction (MTP): one more layer, which guesses the token after next."""

from dataclasses import dataclass, replace

from halfbyte.kernels.ops import Norm, Projection
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.families import Architecture
from halfbyte.loaders.formats.format import FLOAT_TYPES, LinearName
from halfbyte.loaders.spec import LayerWeights

BASES = ("mtp.", "model.mtp.")


@dataclass(frozen=True, slots=True, kw_only=True)
class DraftWeights:
    """The layer reads a projection of a token's embedding and of the final hidden state before that token.

    The embeddings and the output head are the model's.
    """

    embedding_norm: Norm
    hidden_norm: Norm
    projection: Projection  # [hidden_size, 2 * hidden_size], whose first inputs are the embedding's
    layer: LayerWeights
    output_norm: Norm


class DraftCheckpoint(NativeCheckpoint):
    """A head's tensors, which lie as those of a decoder of one layer do. `weights` alone reads them."""

    def weights(self) -> DraftWeights:
        return DraftWeights(
            embedding_norm=self._input_norm("embedding"),
            hidden_norm=self._input_norm("hidden"),
            projection=self.projection(self._joining),
            layer=self.layer(0),
            output_norm=self._norm(f"{self.base}norm"),
        )

    def _find_tensors(self) -> None:
        width = self.spec.hidden_size
        self.head = LinearName(self.layout.head, self.spec.vocab_size, width)  # which the model reads
        self._joining = LinearName(f"{self.base}fc", width, 2 * width)
        self._find_layers([self._joining])

    def _input_norm(self, kind: str) -> Norm:
        module = f"{self.base}pre_fc_norm_{kind}"
        self.store.expect(f"{module}.weight", self.spec.hidden_size, dtypes=FLOAT_TYPES)
        return self._norm(module)


def find_draft_head(model: NativeCheckpoint) -> DraftCheckpoint | None:
    """The head of a model that has one. Raises LoadError if it does not fit the model."""
    if (layer := model.family_layout.draft_layer) is None:
        return None
    store = model.source.draft_tensors()
    base = next((base for base in BASES if any(name.startswith(base) for name in store)), None)
    if base is None:
        return None
    own = store.replacing({name for name in store if not name.startswith(base)}, {})
    spec, layout = replace(model.spec, layers=(layer,)), replace(model.family_layout, base=base)
    architecture = Architecture(spec, layout, model.model_type)
    return DraftCheckpoint(architecture, model.source, model.source.quantize_config, own)
