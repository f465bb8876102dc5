"""Find the scripts that a shell command names, with the scripts and modules that those use in turn."""

import glob
import os
import re
import shlex
from pathlib import Path
from string import Template

from burnish.user_code.imports import absolute, imported_files, is_file, is_installed, module_files, portable

_SHELL = (".sh", ".bash", ".zsh")
_SCRIPTS = (*_SHELL, ".py", ".sql", ".js", ".mjs", ".ts", ".R", ".r", ".rb", ".pl", ".jl", ".awk", ".jq")
# One shell word, or a `>`. shlex would refuse a lone quote, which a comment or a here-document may hold.
_TOKEN = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\\.|[^\s;|&<>()`"'\\])+|>""")
# Ways to write the working folder, and the folder of the running script.
_HERE = re.compile(r"""\$\(pwd\)|`pwd`""")
_SCRIPTS_FOLDER = re.compile(r"""\$\(dirname "?\$\{?(0|BASH_SOURCE(\[0])?)}?"?\)""")


def scripts_in(command: str, root: Path) -> list[str]:
    """Return the paths, from the workspace, of the scripts that a command names and the modules that those import."""
    search = _Search(root)
    search.read(command)
    named = {portable(file, root, search.named_absolutely): file for file in search.scripts}
    python = [name for name, file in named.items() if _language(file) == "python"]
    return [*named, *imported_files(root, python, [*search.folders, *search.python_path])]


class _Search:
    """A search for scripts in a shell command.

    The command is not run, so its working folder is not known. A name is looked for in every folder entered so far.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.folders = [root]
        self.variables = {**os.environ, "PWD": "."}
        self.python_path: list[Path] = []
        self.named_absolutely: list[Path] = []
        self.scripts: list[Path] = []

    def read(self, text: str) -> None:
        """Add the scripts that shell text names to `scripts`."""
        text = _HERE.sub(".", text.replace("\\\n", ""))
        before = ""
        for token in _TOKEN.findall(text):
            unquoted = "".join(shlex.split(token))
            word = Template(unquoted).safe_substitute(self.variables)
            if before in ("cd", "pushd"):
                self.folders += [path for path in self._paths(word) if path.is_dir() and path not in self.folders]
            elif before == "-m" and all(part.isidentifier() for part in word.split(".")):
                self._add_module(word)
            elif before != ">":  # what the command writes is no input
                self._read_word(word)
            # A quoted word may be a command itself, as in `sh -c '...'` and "$(cat q.sql)".
            is_quoted = "'" in token or '"' in token
            if is_quoted and _TOKEN.findall(unquoted) != [unquoted]:
                self.read(unquoted)
            before = token

    def _read_word(self, word: str) -> None:
        """Note any variable that a word assigns, and add any script that it names."""
        name, is_assigned, value = word.partition("=")
        if is_assigned and name.isidentifier():
            self.variables[name] = value
        if name == "PYTHONPATH":
            self.python_path += [path for folder in value.split(os.pathsep) for path in self._paths(folder)]
        # Also `--file=q.sql`, curl's `@q.sql` and `-fq.sql`.
        for candidate in dict.fromkeys([word, value, re.sub(r"^(@|-\w)", "", word)]):
            for path in self._paths(candidate):
                self._add(path)

    def _add_module(self, name: str) -> None:
        """Add the files that `python -m NAME` runs."""
        for folder in self._module_folders():
            for file in module_files(f"{name}.__main__", folder):
                self._add(file)

    def _module_folders(self) -> list[Path]:
        """Return the folders in which `python -m` may find one of the user's modules."""
        folders = list(self.folders)
        for entry in self.variables.get("PYTHONPATH", "").split(os.pathsep):
            folders += [path for path in self._paths(entry) if path.is_relative_to(self.root)]
        return folders

    def _paths(self, word: str) -> list[Path]:
        """Return the existing paths that a word may stand for. Only a glob for scripts is expanded."""
        paths = [absolute(folder, word) for folder in self.folders] if word else []
        if glob.has_magic(word) and word.endswith(_SCRIPTS):
            for folder in self.folders:
                paths += [absolute(folder, name) for name in sorted(glob.glob(word, root_dir=folder))]  # noqa: PTH207
        existing = [path for path in dict.fromkeys(paths) if os.path.exists(path)]  # noqa: PTH110
        if word.startswith(("/", "~")):
            self.named_absolutely += existing
        return existing

    def _add(self, file: Path) -> None:
        """Add a file if it is a script, and read it in turn if it is a shell script of the workspace."""
        if file in self.scripts or not is_file(file) or is_installed(file):
            return
        is_inside = file.is_relative_to(self.root)
        if file.suffix in _SCRIPTS or (is_inside and _shebang(file)):
            self.scripts.append(file)
            # A shell script from elsewhere, such as conda.sh, is not followed: it would name half the machine.
            if is_inside and _language(file) == "shell":
                lines = file.read_text(errors="replace").splitlines()
                text = "\n".join(line for line in lines if not line.lstrip().startswith("#"))
                folder = os.path.relpath(file.parent, self.root)
                self.read(_SCRIPTS_FOLDER.sub(lambda _: folder, text))


def _shebang(file: Path) -> bytes:
    """Return a file's `#!` line, or nothing if it has none."""
    if not os.access(file, os.R_OK):
        return b""
    with file.open("rb") as opened:
        line = opened.readline(200)
    return line if line.startswith(b"#!") else b""


def _language(file: Path) -> str | None:
    if file.suffix == ".py" or b"python" in _shebang(file):
        return "python"
    return "shell" if file.suffix in _SHELL or re.search(rb"\b(ba|da|z)?sh\b", _shebang(file)) else None
