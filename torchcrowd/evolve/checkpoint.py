"""Work in progress that is offered again only to the same inputs."""

import hashlib
from pathlib import Path
from typing import Any

from torch import Tensor

from torchcrowd.data.bundles import load_bundle, save_bundle


class Checkpoint:
    """A bundle at `path`, tied to the `inputs` (tensors and plain values) that made it. No path, no checkpoint."""

    def __init__(self, path: str | Path | None, *inputs: object) -> None:
        self.path = None if path is None else Path(path)
        digest = hashlib.sha256()
        for part in inputs if self.path else ():
            digest.update(part.cpu().numpy().tobytes() if isinstance(part, Tensor) else repr(part).encode())
        self.key = digest.hexdigest()

    def load(self) -> Any:
        """What was last saved for these inputs, or None."""
        if self.path is None or not self.path.exists():
            return None
        bundle = load_bundle(self.path)
        return bundle["state"] if isinstance(bundle, dict) and bundle.get("key") == self.key else None

    def save(self, state: Any) -> None:
        if self.path is not None:
            save_bundle({"key": self.key, "state": state}, self.path)
