"""The view in real JupyterLab, and as nbconvert exports it."""

import nbconvert
import nbformat
from playwright.sync_api import expect

from tests.view import lab
from tests.view.cells import DATA, KERNELS, SCAN, SOFTMAX, TABS


def is_lit(row):
    """Whether it has the bar at its left, which does not depend on seeing colour."""
    return " 4px " in row.evaluate("row => getComputedStyle(row).boxShadow")


def check_linking(tab):
    """Source, IR and CUDA: any one lights up the others, by pointer and by keyboard."""
    panes = [tab.locator(".source"), *tab.locator(".pane").all()]
    first, second = ([pane.locator(f".l{n}").first for pane in panes] for n in (1, 2))
    assert len(panes) == 3
    for row in second:
        row.hover()
        assert list(map(is_lit, first + second)) == [False] * 3 + [True] * 3
    tab.page.mouse.move(0, 0)
    first[0].focus()
    assert list(map(is_lit, first + second)) == [True] * 3 + [False] * 3
    tab.page.keyboard.press("Tab")
    assert list(map(is_lit, first + second)) == [False] * 3 + [True] * 3


def test_jupyterlab(chromium, nvrtc, tmp_path):
    setup = f"import numpy as np\nrng = np.random.default_rng(0)\n{DATA}"
    softmax = f"%%arrgpu --target sim\n{SOFTMAX}"
    lab.write_notebook(tmp_path / "view.ipynb", [setup, KERNELS, SCAN, softmax])
    with lab.server(tmp_path) as address, chromium.new_page(viewport=lab.WINDOW) as page:
        notebook = lab.Notebook(page, address("view.ipynb"))
        notebook.run(0)
        expect(notebook.run(1)).to_contain_text("defined transpose, scan")

        inside = lab.open_tab(notebook.run(2), "Inside a block")
        inside.get_by_role("button", name="Barrier by barrier").click()
        expect(inside).to_contain_text("At barrier 1 of 10")
        inside.locator(".player button").first.click()
        expect(inside).not_to_contain_text("At barrier 1 of 10")
        inside.locator(".player button").first.click()
        inside.get_by_role("slider").press("End")
        expect(inside.locator(".values > span")).to_have_text([str(n) for n in range(1, 33)])

        view = notebook.run(3)
        expect(view).to_contain_text("1 kernel")
        expect(notebook.cells.nth(3).locator(".ak.saved")).to_be_hidden()
        view.locator(".opener button").press("Enter")
        expect(view.get_by_role("tab")).to_have_text(list(TABS))
        view.get_by_role("tab", name="Source").press("ArrowRight")
        page.keyboard.press("Enter")
        expect(view.locator(".page:visible")).to_contain_text("front end")
        words = ("x.max", "fold max", "Fusion saves", "Occupancy", "The whole cell", "Instr.")
        for title, word in zip(TABS, words):
            expect(lab.open_tab(view, title)).to_contain_text(word)
        check_linking(lab.open_tab(view, "Stages"))

        lab.open_tab(view, "Kernels").get_by_role("button", name="new --cuda cell").click()
        expect(notebook.cells).to_have_count(6)
        expect(notebook.cells.nth(5)).to_contain_text("arguments.values()")
        expect(notebook.run(4)).to_contain_text("defined cell_")
        expect(notebook.run(5)).to_contain_text("1 kernel")
        assert notebook.errors == []


def test_the_exported_form(chromium, notebook, nvrtc):
    notebook.python(DATA)
    bundles = notebook.outputs(f"%%arrgpu --target sim\n{SOFTMAX}")
    outputs = [nbformat.v4.new_output("display_data", bundle) for bundle in bundles]
    document = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("", outputs=outputs)])
    markup, _ = nbconvert.HTMLExporter().from_notebook_node(document)
    with chromium.new_page(java_script_enabled=False, offline=True) as page:
        page.set_content(markup)
        page.get_by_text("1 kernel").click()
        page.get_by_text("Fusion", exact=True).click()
        expect(page.locator(".ak svg")).to_be_visible()
        page.get_by_text("Stages", exact=True).click()
        expect(page.locator(".ak svg")).to_be_hidden()
        check_linking(page.locator(".ak .tabs > [open]"))
