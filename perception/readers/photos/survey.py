"""What the readers of photos share while they open a source."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from gtpipe.perception.codecs.decoders import Size
from gtpipe.perception.io.locations import absolute, read_each
from gtpipe.perception.io.source_files import DamagedFileError, printable, reading
from gtpipe.perception.model.captures import Skipped
from gtpipe.perception.model.location import Location
from gtpipe.perception.readers.base import ReadOptions, Warnings
from gtpipe.perception.readers.photos.files import Folders, split_of_folder
from gtpipe.perception.readers.photos.keys import OwnExport

MISSING_IMAGES = "labelled images are missing, so they are null. If they were moved, say where with `images=`"
SWAPPED_CORNERS = "boxes have their corners swapped, which were put in order"
IN_TWO_SPLITS = "images are listed for two splits, and were kept in the first of train, val and test"

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Photo(NamedTuple):
    """One row."""

    folder: Location | None
    """None if the image is missing."""
    name: str
    """The image's path from `folder`."""
    size: Size
    split: str | None
    labels: Location | None = None
    """The file that says which objects it shows. None if nothing does."""


class Survey:
    """What opening the source in the folder `root` has learnt so far, and what it does about damage."""

    def __init__(self, root: Location, options: ReadOptions) -> None:
        self.root, self.options = absolute(root), options
        self.split = split_of_folder(self.root.name)
        """The split that the folder holds, if it is one of a larger dataset."""
        self.name = printable((self.root.parent if self.split else self.root).name)
        self.folders, self.export = Folders(), OwnExport(self.root)
        self.warnings, self.notes, self.skipped = Warnings(), list[str](), list[Skipped]()
        self.files: list[Location] = []
        """Those that were read, and may lie in no folder that was listed."""

    def size_of(self, image: Location) -> Size:
        """Read an image's size from its header."""
        from gtpipe.perception.codecs.photos import photo_size  # Pillow is slow to import

        with reading(image):
            return photo_size(image)

    def read_all(self, read: Callable[[_Item], _Result], items: Sequence[_Item]) -> Iterator[tuple[_Item, _Result]]:
        """Yield each item with its result. One whose file is damaged goes to `skip`."""

        def attempt(item: _Item) -> _Result | DamagedFileError:
            try:
                return read(item)
            except DamagedFileError as error:
                return error

        for done, (item, result) in enumerate(zip(items, read_each(self.root, attempt, items), strict=True), 1):
            if isinstance(result, DamagedFileError):
                self.skip(result)
            else:
                yield item, result
            self.options.report("Scanning files", done, len(items))

    def skip(self, error: DamagedFileError) -> None:
        """List a damaged file in `skipped` if the user asked for that, and otherwise raise its error."""
        if not self.options.skip_damaged:
            raise error
        self.skipped.append(Skipped(self.relative(error.path), error.cause))

    def relative(self, path: Location) -> str:
        """The path from the root, or just the name of a file outside it. Warnings are stored and shared."""
        own, root = path.parts, self.root.parts
        return printable("/".join(own[len(root) :]) if own[: len(root)] == root else path.name)
