"""Installs one conda-forge package, with what it needs: `conda_forge.py SPEC FOLDER`."""

import asyncio
import os
import shutil
import sys
from pathlib import Path

import rattler


async def install(spec: str, folder: Path) -> None:
    downloads = folder.parent / "downloads"
    records = await rattler.solve(
        ["conda-forge"],
        [spec],
        gateway=rattler.Gateway(cache_dir=downloads / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    # `shardgate dev` takes any mongod that it finds, so the folder appears whole or not at all.
    partial = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    await rattler.install(
        records,
        partial,
        alternative_target_prefix=folder,
        cache_dir=downloads / "packages",
        show_progress=sys.stderr.isatty(),
    )
    partial.rename(folder)


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1], Path(sys.argv[2])))
    # With rattler's threads still running, the interpreter sometimes crashes as it shuts down.
    os._exit(0)
