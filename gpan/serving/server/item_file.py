"""The item table that a server adds to its model, and reads again when the file changes."""

from dataclasses import replace

from gpan.core.errors import InputError
from gpan.serving.server.served_model import ServedModel, warmed
from gpan.serving.server.watched import WatchedFiles


class ItemFile(WatchedFiles[ServedModel]):
    """Its `content` is the model as it was trained, with the rows that the file last held."""

    def __init__(self, file: str, model: ServedModel) -> None:
        self._file, self._trained, self.content = file, model, model
        super().__init__([file], self._extended)

    def use(self, model: ServedModel) -> None:
        """Change to another model. If that cannot take the file, it answers with its own table."""
        self._trained = self.content = model
        try:
            self.content, self.error = self._extended(), None
        except InputError as error:
            self.error = str(error)

    def _extended(self) -> ServedModel:
        new, old = self._trained.recommender.with_items(self._file), self.content.recommender
        is_same = new.items and old.items and new.items.digest == old.items.digest
        return self.content if is_same else replace(self._trained, recommender=warmed(new))
