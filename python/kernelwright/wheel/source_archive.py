"""Read, write and unpack an sdist."""

import gzip
import io
import tarfile
from pathlib import Path, PurePosixPath

from kernelwright.errors import BuildError
from kernelwright.files import replacing, write_atomically

#: By path in the project: the content, and whether it is executable.
Files = dict[str, tuple[bytes, bool]]


def read(sdist: Path) -> Files:
    """Return the files of an sdist, without its top folder."""
    files = {}
    try:
        with tarfile.open(sdist) as archive:
            for member in archive:
                top, *parts = PurePosixPath(member.name).parts
                if top == "/" or ".." in parts:
                    raise ValueError(f"{member.name} lies outside it")
                # A link gives the content of the member that it points to.
                if parts and not member.isdir() and (stream := archive.extractfile(member)):
                    files["/".join(parts)] = (stream.read(), bool(member.mode & 0o100))
    except (tarfile.TarError, OSError, EOFError, KeyError, ValueError) as error:
        raise BuildError(f"{sdist.name} is not a usable sdist: {error}.") from None
    return files


def write(sdist: Path, files: Files, moment: int) -> None:
    """Write an sdist. The same files give the same bytes: no owner, umask, order or clock shows."""
    top = sdist.name.removesuffix(".tar.gz")
    with (
        replacing(sdist) as scratch,
        scratch.open("wb") as raw,
        gzip.GzipFile("", "wb", fileobj=raw, mtime=0) as zipped,
        tarfile.open(fileobj=zipped, mode="w", format=tarfile.PAX_FORMAT) as archive,
    ):
        for name, (content, executable) in sorted(files.items()):
            member = tarfile.TarInfo(f"{top}/{name}")
            member.size, member.mtime = len(content), moment
            member.mode = 0o755 if executable else 0o644
            archive.addfile(member, io.BytesIO(content))


def unpack(sdist: Path, folder: Path) -> None:
    for name, (content, executable) in read(sdist).items():
        write_atomically(folder / name, content, executable=executable)
