"""The characters in the user-data folder."""

from dataclasses import replace
from pathlib import Path

from halfbyte.modules.library.cards import Character, read_card
from halfbyte.modules.library.document_folder import DocumentFolder, require_name, unique_name
from halfbyte.modules.library.documents import naming_file, write_atomically
from halfbyte.modules.library.errors import ActionError, NotFound
from halfbyte.modules.library.png import PNG_SIGNATURE, thumbnail


class Characters:
    def __init__(self, user_data: Path) -> None:
        self._files = DocumentFolder(user_data / "characters", _named_card)

    def __contains__(self, name: object) -> bool:
        return any(name in (listed, path.stem) for listed, (path, _) in self._files.entries().items())

    def names(self) -> list[str]:
        return list(self._files.entries())

    def get(self, name: str) -> Character:
        """A character by its name, or by its file's stem as text-generation-webui's clients give it."""
        return self._find(name)[1]

    def picture(self, name: str) -> Path | None:
        entry = self._files.entries().get(name)
        return _picture_beside(entry[0]) if entry else None

    def gallery(self) -> dict[str, bool]:
        """Whether each has a picture."""
        return {name: bool(_picture_beside(path)) for name, (path, _) in self._files.entries().items()}

    def save(self, character: Character, replacing: str | None = None) -> None:
        """A new character, or with `replacing` a change to one, which may rename it."""
        require_name(character.name)
        with self._files.lock:
            if character.name != replacing and character.name in self.names():
                raise ActionError(
                    f"There is already a character called {character.name}; choose another name"
                )
            self._files.save(replacing or character.name, character.document())

    def delete(self, name: str) -> None:
        self._files.delete(self._find(name)[0])

    def add_file(self, file_name: str, data: bytes) -> str:
        """Returns the name that it got, which replaces nothing."""
        character = read_card(file_name, data)
        with naming_file(file_name):
            picture = thumbnail(data) if data.startswith(PNG_SIGNATURE) else None
        with self._files.lock:
            return self._add(character, picture)

    def _add(self, character: Character, picture: bytes | None) -> str:
        entries = self._files.entries()
        others = [
            name for name, (_, held) in entries.items() if replace(held, name=character.name) != character
        ]
        name = unique_name(character.name, others)
        if name in entries:
            path = entries[name][0]
        else:
            path = self._files.save(name, replace(character, name=name).document())
        if picture and not _picture_beside(path):
            write_atomically(path.with_suffix(".png"), picture)
        return name

    def _find(self, name: str) -> tuple[Path, Character]:
        """A character and its file.

        It has the name that it is listed by, which has a number if another file holds the same one.
        """
        entries = self._files.entries()
        by_stem = (listed for listed, (path, _) in entries.items() if path.stem == name)
        listed = name if name in entries else next(by_stem, None)
        if listed is None:
            raise NotFound(f"There is no character called {name!r}; add it in the Characters tab")
        path, character = entries[listed]
        return path, replace(character, name=listed)


def _picture_beside(path: Path) -> Path | None:
    pictures = (path.with_suffix(suffix) for suffix in (".png", ".jpg", ".jpeg"))
    return next((picture for picture in pictures if picture.is_file()), None)


def _named_card(file_name: str, data: bytes) -> tuple[str, Character]:
    character = read_card(file_name, data)
    return character.name, character
