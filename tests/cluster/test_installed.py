"""The package works outside the checkout."""

import subprocess
import sys
import sysconfig
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def test_a_built_wheel_serves_a_model_and_its_page(lab, tiny):
    def run(*command):
        return subprocess.run(command, check=True, cwd=lab.folder, stdout=subprocess.PIPE, text=True).stdout.strip()

    run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)  # by way of the sdist
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    python = lab.folder / "venv/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *lab.folder.glob("dist/*.whl"))
    # Borrow the dependencies. A folder added this way has its own .pth files ignored, so the checkout stays unseen.
    packages = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert str(ROOT) not in run(python, "-c", "import sys; print(*sys.path, sep='\\n')").splitlines()

    (lab.folder / "inference").mkdir()  # a folder of the user's that has one of our packages' names
    (lab.folder / "inference/__init__.py").write_text("raise SystemExit('not ours')")
    assert "wire version" in run(lab.folder / "venv/bin/hearth", "--version")
    demo = lab.run("demo", [lab.folder / "venv/bin/node", "demo", "--nodes", 2, "--model", f"{tiny}:q4"])
    assert demo.ask("").usage.completion_tokens == 12 and len(demo.layers("tiny:q4")) == 2
    for file in (ROOT / "api/web").rglob("*.*"):
        assert urllib.request.urlopen(f"{demo.url}/{file.relative_to(ROOT / 'api')}").read() == file.read_bytes()
