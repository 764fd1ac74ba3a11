"""docker/compose.yaml without Docker: each service's own command, as a local process on ports of our choosing."""

import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
COMPOSE = ROOT / "docker" / "compose.yaml"
PROGRAMS = ("docker-compose", "initdb", "postgres", "psql", "weed")
PASSWORDS = ("POSTGRES_PASSWORD", "PREFECT_PASSWORD", "S3_SECRET_KEY")
_PORT = r"\b(?:5432|4200|5000|1?(?:9333|8080|8888|8333))\b"


def compose_config(env_file):
    command = [
        "docker-compose",
        "-f",
        COMPOSE,
        "--env-file",
        env_file,
        "--profile",
        "gpu",
        "config",
        "--format",
        "json",
    ]
    return subprocess.run(command, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True, check=False)


def wait_until(condition, what, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}"
        time.sleep(0.3)
    return found


class Stack:
    def __init__(self, folder):
        self.folder, self.processes = folder, {}
        self.passwords = {name: f"{secrets.token_hex(8)}@/%" for name in PASSWORDS}
        (folder / "inputs").mkdir()
        lines = [f"{name}={value}" for name, value in (self.passwords | {"INPUTS_DIR": folder / "inputs"}).items()]
        (folder / ".env").write_text("\n".join(lines))
        done = compose_config(folder / ".env")
        assert done.returncode == 0, done.stderr
        self.config = json.loads(done.stdout)
        with ExitStack() as taken:
            free = (taken.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(99))
            self.ports = {port: str(next(free)) for port in set(re.findall(_PORT, COMPOSE.read_text()))}

    def up(self):
        self.start("s3")
        self._start_postgres()
        self.start("prefect")
        self.start("mlflow")
        self.wait_until_healthy("s3")
        assert self.start("bucket").wait() == 0, self.log("bucket")
        del self.processes["bucket"]
        self.wait_until_healthy("prefect")
        self.start("cpu-worker")
        self.start("gpu-worker")
        self.wait_until_healthy("mlflow")

    def down(self):
        for name in reversed(list(self.processes)):
            self.kill(name)

    def local(self, name, text):
        """Return `text` with the hosts, ports and volumes of the containers replaced by ours."""
        text = re.sub(r"\b(postgres|s3|prefect|mlflow)(?=:\d)|0\.0\.0\.0", "127.0.0.1", text)
        text = re.sub(_PORT, lambda port: self.ports[port[0]], text)
        return re.sub(r"(?:^|(?<==))/(state|data)\b", lambda _: str(self.folder / name), text)

    def environment(self, name):
        own = ("PREFECT_", "MLFLOW_", "QUANTMILL_", "AWS_", "PG")
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(own)}
        given = {key: self.local(name, value) for key, value in self.config["services"][name]["environment"].items()}
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        inherited["QUANTMILL_LEASE_SECONDS"] = "15"
        inherited["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))  # Plugins.
        return inherited | {"PATH": path, "HOME": str(self.folder / name), "no_proxy": "127.0.0.1"} | given

    def start(self, name, user=None, **variables):
        (self.folder / name).mkdir(exist_ok=True)
        command = [self.local(name, word) for word in self.config["services"][name]["command"]]
        with (self.folder / f"{name}.log").open("a") as log:
            options = dict(cwd=self.folder / name, stdin=subprocess.DEVNULL, stdout=log, stderr=log, user=user)
            env = self.environment(name) | variables
            self.processes[name] = subprocess.Popen(command, env=env, start_new_session=True, **options)
        return self.processes[name]

    def kill(self, name, daemons=True):
        """As when a container is lost: the service goes with all that it started, or but for what has left its tree."""
        process = self.processes.pop(name)
        if name == "postgres":  # Killed, it would leave its shared memory behind.
            process.send_signal(signal.SIGQUIT)
        elif process.poll() is None:
            tree = psutil.Process(process.pid).children(recursive=True)
            for member in [*(self._at_home(name) if daemons else []), *tree, process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()

    def log(self, name):
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def _at_home(self, name):
        """Only what the service started has this HOME."""
        found = psutil.process_iter(["environ"])
        return [each for each in found if (each.info["environ"] or {}).get("HOME") == str(self.folder / name)]

    def _start_postgres(self):
        """Do what the image's entry point does: make the cluster and the user, and run the scripts."""
        user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
        env, folder = self.environment("postgres"), self.folder / "postgres"
        folder.mkdir()
        (folder / "password").write_text(env["POSTGRES_PASSWORD"])
        if user:
            shutil.chown(folder, user)
        initdb = ["initdb", "--no-sync", "-U", env["POSTGRES_USER"], "--pwfile=password", "-A", "scram-sha-256", "data"]
        subprocess.run([*initdb, "-E", "UTF8", "--no-locale"], cwd=folder, user=user, check=True, capture_output=True)
        with (folder / "data" / "postgresql.conf").open("a") as settings:
            settings.write("unix_socket_directories = ''\nfsync = off\n")
        self.start("postgres", user, PGDATA=str(folder / "data"))
        self.wait_until_healthy("postgres")
        psql = ["psql", "-h", "127.0.0.1", "-p", self.ports["5432"], "-U", env["POSTGRES_USER"], "-q", "postgres"]
        script = self.config["configs"]["databases"]["content"]
        subprocess.run(psql, input=script, text=True, check=True, env=env | {"PGPASSWORD": env["POSTGRES_PASSWORD"]})

    def wait_until_healthy(self, name):
        check = [self.local(name, word) for word in self.config["services"][name]["healthcheck"]["test"][1:]]
        url = re.search(r"http://[^' ]+", " ".join(check))

        def is_healthy():
            assert self.processes[name].poll() is None, self.log(name)
            if url is None:
                return subprocess.run(check, capture_output=True, check=False).returncode == 0
            with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url[0]):
                return True
            return False

        wait_until(is_healthy, name)
