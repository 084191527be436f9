import os
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture
def mongosh(tmp_path):
    """Runs the mongosh on PATH against MONGODB_URI, and returns what it printed."""

    def mongosh(*arguments, typed=""):
        env = {
            **os.environ,
            "HOME": str(tmp_path),
            "MONGOSH_GLOBAL_CONFIG_FILE_FOR_TESTING": str(HERE / "settings.yaml"),
        }
        command = ["mongosh", os.environ["MONGODB_URI"], *arguments]
        shell = subprocess.run(
            command, input=typed, capture_output=True, text=True, env=env, cwd=HERE, timeout=120
        )
        assert shell.returncode == 0, shell.stdout + shell.stderr
        return shell.stdout

    return mongosh
