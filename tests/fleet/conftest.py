"""A bridge and a chain of simulated boards below it, each calling the one before over UDP."""

import pytest

from tools.kit.processes import free_port, run_midge, wait_until


class Fleet:
    """Each node's settings are in NAME.toml, in the folder that commands run in."""

    def __init__(self, start, folder):
        self._start, self.folder = start, folder
        self.nodes, self._udp = {}, {}

    def write(self, name, parent=None, child=None, key="first", child_key="first", more=""):
        def udp(node):
            port = self._udp.setdefault(node, free_port())
            return f'type = "udp", host = "127.0.0.1", port = {port}'

        lines = [f'name = "{name}"']
        if parent:
            lines += [f'uplink.via = [{{ {udp(parent)}, key = "the {key} key of {name}" }}]']
        if child:
            secret = f'"the {child_key} key of {child}"'
            lines += [f"downlinks = [{{ {udp(name)}, keys.{child} = {secret} }}]"]
        (self.folder / f"{name}.toml").write_text("\n".join([*lines, more]))

    def start(self, name, *flags, **options):
        command, file = "bridge" if name == "bridge" else "sim", self.folder / f"{name}.toml"
        self.nodes[name] = self._start(command, *flags, settings=file, store=name, **options)
        return self.nodes[name]

    def chain(self, *names, flags=()):
        line = [None, "bridge", *names, None]
        for parent, name, child in zip(line, line[1:], line[2:], strict=False):
            self.write(name, parent, child)
            self.start(name, *flags if parent else ())
        self.wait_for(names[-1])

    def midge(self, *arguments):
        return run_midge(*arguments, "--port", self.nodes["bridge"].port, cwd=self.folder)

    def wait_for(self, name, *login):
        wait_until(lambda: self.midge("pub", "x", "--node", name, *login).returncode == 0, name)

    def deploy(self, *arguments, app=None, code=0):
        if app:
            (self.folder / "app.py").write_text(app)
        result = self.midge("deploy", *arguments, *["--app", "app.py"] * bool(app))
        assert result.returncode == code, result.stdout + result.stderr
        return result.stdout + result.stderr

    def logs(self, name):
        return self.midge("logs", "--node", name).stdout


@pytest.fixture
def fleet(start, tmp_path):
    return Fleet(start, tmp_path)
