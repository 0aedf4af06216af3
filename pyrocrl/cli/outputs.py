"""Where results go. A file is whole or absent, and replaces another only under ``--force``."""

import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path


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
        with tempfile.TemporaryDirectory(prefix=".pyrocrl-", dir=self.folder) as scratch:
            draft = Path(scratch) / name
            writer(draft)
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            if not self._begun:
                self._make_room(name)
            if (self.folder / name).exists():
                shutil.copymode(self.folder / name, draft)
            os.replace(draft, self.folder / name)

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
        with tempfile.TemporaryFile(dir=nearest):
            pass

    def _present(self) -> list[Path]:
        return [self.folder / name for name in self._names if os.path.lexists(self.folder / name)]

    def _make_room(self, first: str) -> None:
        """Remove the earlier results, so that those of two fits never lie side by side."""
        self._begun = True
        if self._present() and not self._force:  # another run got here in the meantime, and both are kept
            self.folder = Path(tempfile.mkdtemp(prefix="pyrocrl-", dir=self.folder))
        for path in self._present():
            if path.name != first:
                path.unlink()
