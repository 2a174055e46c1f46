import gc
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ["CUDA_VISIBLE_DEVICES"] = "-1"

ON_STAND_IN = "STANDIN_GPUS" in os.environ
if ON_STAND_IN:
    import standin  # noqa: F401
else:
    import tensorflow as tf

    # Devices can be split only once per process, so every test sees these four.
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
    )
    tf.config.list_logical_devices()

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """A test marked `gpus(count, megabytes=2048)` runs again in a process that has so many stand-in GPUs."""
    marker = pyfuncitem.get_closest_marker("gpus")
    if marker is None or ON_STAND_IN:
        return None
    machine = {"STANDIN_GPUS": str(marker.args[0]), "STANDIN_MB": str(marker.kwargs.get("megabytes", 2048))}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--basetemp", Path("inner").resolve()]
    done = subprocess.run(
        [*command, "--show-capture=stdout", pyfuncitem.nodeid],  # TensorFlow's log would crowd the failure out
        cwd=pyfuncitem.config.rootpath,
        env=os.environ | machine,
        capture_output=True,
        text=True,
        timeout=900,
    )
    if done.returncode or "1 passed" not in done.stdout:
        pytest.fail(done.stdout[-8000:] + done.stderr[-2000:], pytrace=False)
    return True


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Each test has a working folder and a tuning cache of its own, and can import the modules in tests/."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))


@pytest.fixture(autouse=True)
def small_heap():
    """TensorFlow keeps millions of objects from earlier tests, which every full collection would walk again."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def clock(monkeypatch):
    from support import Clock

    return Clock(monkeypatch)


@dataclass
class Result:
    status: int
    out: str
    err: str


def _checked(result, status):
    assert status is None or result.status == status, result.out + result.err
    return result


@pytest.fixture
def cli(capsys):
    """The command line in this process, which spares each test the loading of TensorFlow."""
    from trainer.cli import main

    def run(*arguments, status=0):
        capsys.readouterr()
        return _checked(Result(main.run(list(map(str, arguments))), *capsys.readouterr()), status)

    return run


@pytest.fixture
def process():
    def run(*arguments, status=0, program=("-m", "trainer"), timeout=150, **options):
        command = [sys.executable, *program, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
        return _checked(Result(done.returncode, done.stdout, done.stderr), status)

    return run
