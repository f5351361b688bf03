"""The file that leads from an adapter's folder to its weights on Tinker."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from ratoon.core.errors import ModelError

FILE = "tinker.json"


class Trail(BaseModel):
    """Tinker's paths of the weights with their optimizer, and of each frozen version."""

    version: Literal[1] = 1
    state: str
    versions: dict[str, str]

    @staticmethod
    def read(folder: Path) -> "Trail":
        try:
            return Trail.model_validate_json((folder / FILE).read_bytes())
        except FileNotFoundError:
            raise ModelError(
                f"{folder} was not trained on Tinker, and Ratoon cannot upload an adapter. "
                "Use another --backend."
            ) from None
        except ValidationError:
            raise ModelError(f"{folder / FILE} is damaged, or from a newer Ratoon.") from None

    def write(self, folder: Path) -> None:
        (folder / FILE).write_text(self.model_dump_json(indent=2))
