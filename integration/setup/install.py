"""Installs pinned tools into the user's cache: `python3 install.py mongodb node ...`.

Needs only the standard library. A tool that is already there costs nothing.
"""

from __future__ import annotations

import argparse
import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardgate"

RATTLER = "py-rattler==0.30.0"
MONGODB = {"6.0": "6.0.16", "7.0": "7.0.34", "8.0": "8.0.23", "8.3": "8.3.7"}
NODE = "nodejs==24.16.0"
MONGO_TOOLS = "mongo-tools==100.13.0"


def run(*command: str | Path, env: dict[str, str] | None = None) -> None:
    subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr, env=env)


def cached(name: str, pin: str, fill: Callable[[Path], None]) -> Path:
    """Returns the cache's folder `name`, filled anew unless it holds a whole install of `pin`."""
    folder = CACHE / name
    receipt = folder / ".installed"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f".{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (receipt.exists() and receipt.read_text() == pin):
            print(f"Installing {name} into {folder}", file=sys.stderr)
            receipt.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            fill(folder)
            # Written last, so that an interrupted install is made again.
            receipt.write_text(pin)
    return folder


def from_pypi(name: str, requirements: list[str]) -> Path:
    def fill(folder: Path) -> None:
        run(sys.executable, "-m", "venv", folder)
        run(folder / "bin/pip", "install", "-q", "--disable-pip-version-check", *requirements)

    return cached(name, "\n".join([sys.version, *requirements]), fill) / "bin"


def from_conda_forge(name: str, spec: str) -> Path:
    def fill(folder: Path) -> None:
        run(from_pypi("rattler", [RATTLER]) / "python", HERE / "conda_forge.py", spec, folder)

    return cached(name, spec, fill) / "bin"


def python_requirements() -> list[str]:
    lines = (HERE / "requirements.txt").read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def mongodb_series(series: str) -> Path:
    return from_conda_forge(f"mongodb-{series}", f"mongodb=={MONGODB[series]}")


def mongodb() -> Path:
    chosen = os.environ.get("MONGO_BIN")
    if not chosen:
        return mongodb_series("8.0")
    if not shutil.which("mongod", path=chosen):
        sys.exit(f"MONGO_BIN is {chosen}, not a folder that holds mongod. Fix it or unset it.")
    return Path(chosen)


def mongo_tools() -> Path:
    return from_conda_forge("mongo-tools", MONGO_TOOLS)


def node() -> Path:
    return from_conda_forge("node", NODE)


def mongosh() -> Path:
    def fill(folder: Path) -> None:
        shutil.copytree(HERE / "mongosh", folder)
        path = f"{node()}{os.pathsep}{os.environ['PATH']}"
        run("npm", "ci", "--prefix", folder, env={**os.environ, "PATH": path})

    lock = (HERE / "mongosh/package-lock.json").read_text()
    return cached("mongosh", lock, fill) / "node_modules/.bin"


def python() -> Path:
    return from_pypi("python", python_requirements())


def pymongo_tests() -> Path:
    """The tests in PyMongo's source package, without its code, so that they run on the wheel."""
    (pin,) = (line for line in python_requirements() if line.startswith("pymongo=="))

    def fill(folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            only_source = ["--no-deps", "--no-binary", "pymongo", "--disable-pip-version-check"]
            run(python() / "pip", "download", "-q", *only_source, "--dest", scratch, pin)
            (archive,) = Path(scratch).iterdir()
            run("tar", "-xf", archive, "-C", scratch, "--strip-components=1")
            folder.mkdir()
            for part in ("test", "pyproject.toml"):
                Path(scratch, part).rename(folder / part)

    return cached("pymongo-tests", pin, fill)


TOOLS: dict[str, Callable[[], Path]] = {
    "mongodb": mongodb,
    **{f"mongodb-{series}": partial(mongodb_series, series) for series in MONGODB},
    "mongo-tools": mongo_tools,
    "node": node,
    "mongosh": mongosh,
    "python": python,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", nargs="+", choices=TOOLS)
    for tool in parser.parse_args().tools:
        try:
            TOOLS[tool]()
        except (subprocess.CalledProcessError, OSError) as error:
            cure = " Or set MONGO_BIN to a folder that holds mongod." if tool == "mongodb" else ""
            sys.exit(f"Could not install {tool}: {error}\nMend that and try again.{cure}")


if __name__ == "__main__":
    main()
