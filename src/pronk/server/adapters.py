"""Load and unload adapters while serving, from one folder that the operator has named."""

import os
import reprlib
from contextlib import suppress
from pathlib import Path

from pydantic import Field

from pronk.errors import Error, OptionError
from pronk.server.catalog import Catalog, NotFoundError, Target
from pronk.server.dialects.bodies import Body, Json, Part


class LoadAdapterBody(Body):
    lora_name: str = Field(min_length=1, max_length=200)
    lora_path: str = Field(description="Within the folder given as --adapter-dir")
    load_inplace: bool = Field(False, description="Replace an adapter of the same name")

    def answer(self, catalog: Catalog, folder: Path) -> Json:
        model, name = catalog.find(self.model).model, self.lora_name
        for other in catalog:
            if other.name == name and not (self.load_inplace and other.adapter and other.model is model):
                hint = "; set load_inplace to replace it" if other.adapter and other.model is model else ""
                raise OptionError(f"the name {name!r} is taken{hint}", "lora_name")
        source = _within(folder, self.lora_path)
        try:
            model.load_adapter(name, source)
        except Error as error:
            field = "lora_name" if getattr(error, "option", None) == "adapters" else "lora_path"
            raise OptionError(str(error).replace(str(folder), "."), field) from None
        return Target(name, model, name).card()


class UnloadAdapterBody(Part):
    harmless = frozenset({"lora_int_id"})
    lora_name: str

    def answer(self, catalog: Catalog, folder: Path) -> Json:
        for target in catalog:
            if target.adapter == self.lora_name:
                target.model.unload_adapter(self.lora_name)
                return {"id": self.lora_name, "object": "model", "deleted": True}
        raise NotFoundError(f"no adapter is named {reprlib.repr(self.lora_name)}", "lora_name")


def _within(folder: Path, given: str) -> Path:
    """An existing path, which so cannot be taken for a hub id. The error tells nothing of files outside."""
    with suppress(OSError, ValueError, RuntimeError):
        # Checked by spelling first, since on Windows even resolving a network path makes a connection.
        if Path(os.path.normpath(folder / given)).is_relative_to(folder):
            path = (folder / given).resolve(strict=True)
            if path.is_relative_to(folder):
                return path
    raise NotFoundError(f"the adapter folder holds no {reprlib.repr(given)}", "lora_path")
