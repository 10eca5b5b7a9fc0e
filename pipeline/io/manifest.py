"""The versioned JSON file that describes a stored folder."""

import json
from typing import ClassVar, Self

from pydantic import BaseModel

from prectr.pipeline.errors import Damaged
from prectr.pipeline.io import storage
from prectr.pipeline.migrations.manifests import upgraded


class Manifest(BaseModel):
    """A versioned JSON file. It is written last, so it also marks its folder as complete."""

    FILE: ClassVar[str]
    VERSION: ClassVar[int] = 1

    @classmethod
    def is_in(cls, folder: str) -> bool:
        return storage.exists(storage.join(folder, cls.FILE))

    def save(self, folder: str) -> None:
        content = {"format_version": self.VERSION, **self.model_dump(mode="json")}
        storage.write_json(storage.join(folder, self.FILE), content)

    @classmethod
    def load(cls, folder: str) -> Self:
        path = storage.join(folder, cls.FILE)
        try:
            content = json.loads(storage.read_text(path))
            return cls.model_validate(upgraded(path, content, cls.VERSION))
        except (ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{path} is damaged, or was not written by prectr.") from error
