"""Where results go. A file is whole or absent, and replaces another only under ``--force``."""

import os
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

from pyrocrl.io.atomic import draft_of, put_in_place
from pyrocrl.notices import warn


class Outputs:
    """Files called ``names`` in a ``folder``, which is checked at once and created with the first of them."""

    def __init__(self, folder: Path, names: Sequence[str], inputs: Sequence[Path], force: bool) -> None:
        self.folder, self._names, self._force, self._begun = folder, names, force, False
        try:
            self._check(inputs)
        except OSError as error:
            raise ValueError(f"Cannot write to {folder} ({error.strerror}). Choose another --out.") from error

    def write(self, name: str, writer: Callable[[Path], object]) -> None:
        """Have ``writer`` fill a scratch file, then move that into place."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with draft_of(self.folder / name) as draft:
            writer(draft)
            try:
                if not self._begun:
                    self._make_room(name)
                put_in_place(draft, self.folder / name)
            except PermissionError as error:  # Windows locks a file that Excel has open
                locked = error.filename2 or error.filename
                self._move_aside(f"{locked} cannot be replaced, perhaps because another program has it open")
                put_in_place(draft, self.folder / name)

    def _check(self, inputs: Sequence[Path]) -> None:
        for path in self._present():
            if path.exists() and not path.is_file():
                raise ValueError(f"{path} is a folder or a device, where a file must go. Choose another --out.")
            if path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
                raise ValueError(f"{path} is the input, and would be overwritten. Choose another --out.")
        if self._present() and not self._force:
            raise ValueError(f"{self._present()[0]} exists. Pass --force to replace it, or choose another --out.")
        nearest = next(path for path in (self.folder, *self.folder.absolute().parents) if os.path.lexists(path))
        if not nearest.is_dir():
            raise ValueError(f"{nearest} is not a folder. Choose another --out.")
        with draft_of(nearest / "probe") as draft:
            draft.touch()

    def _present(self) -> list[Path]:
        return [self.folder / name for name in self._names if os.path.lexists(self.folder / name)]

    def _make_room(self, first: str) -> None:
        """Remove the earlier results, so that those of two fits never lie side by side."""
        self._begun = True
        if self._present() and not self._force:
            self._move_aside(f"Another run wrote to {self.folder} in the meantime")
        for path in self._present():
            if path.name != first:
                path.unlink()

    def _move_aside(self, cause: str) -> None:
        self.folder /= f"pyrocrl-{uuid.uuid4().hex[:8]}"
        self.folder.mkdir()
        warn(f"{cause}, so the results go to {self.folder}.")
