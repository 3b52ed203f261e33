"""The README and the docs: every example runs, every link resolves, and the generated pages are current."""

import re
import runpy
import tomllib
from collections import Counter

import pytest
import typer.main
from doc_examples import NOT_RUN, PAGES, ROOT, Block, blocks_of, needs_services, run_blocks, tokens_of

from gtpipe.cli.commands import app

TUTORIAL = "docs/tutorial.md"
LOCAL_PAGES = [page for page in PAGES if blocks_of(page) and not needs_services(page)]
GPU_PAGES = [page for page in LOCAL_PAGES if any(block.needs_gpu for block in blocks_of(page))]
COMMANDS = [line for page in PAGES for block in blocks_of(page) for line in block.commands]
MAKEFILE = (ROOT / "Makefile").read_text("utf-8")


@pytest.fixture
def _one_torch_thread():
    """PyTorch's threads spin while other tests have the cores."""
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
@pytest.mark.parametrize("page", [page for page in LOCAL_PAGES if page != TUTORIAL])
def test_the_examples_run(page, tmp_path, request):
    blocks = [block for block in blocks_of(page) if not block.needs_gpu]
    if any(re.search(r"^(import|from) (gtpipe\.)?torch", block.code, re.MULTILINE) for block in blocks):
        request.getfixturevalue("_one_torch_thread")
    run_blocks(blocks, tmp_path)


@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
@pytest.mark.parametrize("page", GPU_PAGES)
def test_the_examples_run_on_the_gpu(page, backend, tmp_path):
    run_blocks(blocks_of(page), tmp_path)


@pytest.mark.usefixtures("_one_torch_thread")
def test_the_tutorials_model_learns_as_well_as_it_says(tmp_path):
    blocks = blocks_of(TUTORIAL)
    *_, shown = re.findall(r"mean IoU (\d\.\d+)", "".join(block.code for block in blocks))
    assert run_blocks(blocks, tmp_path)["mean_iou"]() == pytest.approx(float(shown), abs=0.1)


def test_the_recipe_of_make_demo_runs(tmp_path):
    recipe = re.search(r"^demo:.*\n((?:\t.*\n)+)", MAKEFILE, re.MULTILINE)[1]
    run_blocks([Block("Makefile", "sh", recipe.replace("\t$(BIN)/", ""))], tmp_path)
    assert (tmp_path / "demo" / "preview.png").is_file()


@pytest.mark.parametrize("start", NOT_RUN)
def test_no_command_is_left_out_without_need(start):
    assert any(line.startswith(start) for line in COMMANDS)


def test_installing_takes_the_clone_and_extras_that_exist():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    for line in (line for line in COMMANDS if "pip install" in line):
        assert re.match(r'python -m pip install (\.|"\.\[[a-z,]+\]")( +#|$)', line)
        assert {name for names in re.findall(r"\.\[(.*?)\]", line) for name in names.split(",")} <= extras.keys()


@pytest.mark.parametrize("page", PAGES)
def test_the_make_targets_exist(page):
    named = re.findall(r"(?:^|`)make ([a-z-]+)(?:`|$|  #)", (ROOT / page).read_text("utf-8"), re.MULTILINE)
    assert set(named) <= set(re.findall(r"^([a-z-]+):", MAKEFILE, re.MULTILINE))


def test_the_page_of_commands_has_every_command_and_option():
    page = (ROOT / "docs" / "reference" / "commands.md").read_text("utf-8")
    commands = typer.main.get_command(app).commands
    parameters = [each for command in commands.values() for each in command.params]
    options = {name for each in parameters if not each.hidden for name in each.opts}
    assert set(re.findall(r"`gtpipe (\w+)", page)) == commands.keys()
    assert set(re.findall(r"--[a-z][a-z-]*", page)) == {name for name in options if name.startswith("--")}


@pytest.mark.parametrize("script", sorted(path.name for path in (ROOT / "docs").glob("*_page.py")))
def test_the_generated_pages_are_current(script):
    if script == "python_page.py":
        pytest.importorskip("torch")
    generator = runpy.run_path(str(ROOT / "docs" / script))
    assert generator["PAGE"].read_text("utf-8") == generator["page"](), "Run `make docs`."


def anchors_of(page):
    """The anchors that GitHub gives a page's headings."""
    tokens, seen, anchors = tokens_of(page), Counter(), set()
    for heading in (tokens[at + 1] for at, token in enumerate(tokens) if token.type == "heading_open"):
        text = "".join(part.content for part in heading.children)
        anchor = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
        anchors.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
        seen[anchor] += 1
    return anchors


def links_of(page):
    """Each relative link's file, and its anchor or an empty string."""
    for part in (part for token in tokens_of(page) for part in token.children or ()):
        link = part.attrs.get("href") or part.attrs.get("src")
        if link and "://" not in link:
            name, _, anchor = link.partition("#")
            yield ((ROOT / page).parent / name).resolve() if name else ROOT / page, anchor


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md", "sample_data/README.md"])
def test_every_link_resolves(page):
    links = set(links_of(page))
    assert not [file for file, _ in links if not file.exists()]
    anchors = {file: anchors_of(file) for file in {file for file, anchor in links if anchor}}
    assert not [f"{file.name}#{anchor}" for file, anchor in links if anchor and anchor not in anchors[file]]


def test_the_readme_links_to_every_page():
    assert not {ROOT / page for page in PAGES[1:]} - {file for file, _ in links_of("README.md")}
