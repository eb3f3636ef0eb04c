"""An encoder that was only pretrained, such as ModernBERT. Its vectors say little until a fit has learned from them."""

from sayso.runtime.formats.encoders import Pooled


class PlainEncoder(Pooled):
    format = "encoder"
    max_options = 0
    supported_types = ()
    scope = "a plain encoder answers only through one"

    def read(self) -> None:
        self.read_network("mean")
