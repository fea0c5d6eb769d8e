from playwright.sync_api import expect

from tests.service.page.support import (
    get_texts,
    run_command,
    select_view,
    wait_for_result,
)
from tests.service.server_process import ServerProcess
from tests.support.images import create_image_file, create_small_model


def test_attached_images_are_shown_with_their_spans(visit, tmp_path):
    files = {"a.png": create_image_file(96, 64), "b.jpg": create_image_file(32, 64, "JPEG")}
    for name, data in (files | {"c.png": b"text"}).items():
        (tmp_path / name).write_bytes(data)
    with ServerProcess(f"--model=small={create_small_model(tmp_path)}", "--memo-bytes=0") as server:
        server.home = f"{server.url}/"
        page = wait_for_result(visit(server))
        select_view(page, "Conversation")
        page.get_by_role("button", name="Remove").first.click()
        page.get_by_label("Attach images").set_input_files([tmp_path / name for name in files])
        expect(page.locator("#counts")).to_contain_text(
            "image at tokens 6–12 · image at tokens 12–14"
        )
        assert "".join(get_texts(wait_for_result(page), ".token.image")) == "<|image_pad|>" * 2
        expect(page.locator(".token.image")).to_have_count(8)
        assert run_command(page.text_content("#curl"))["image_spans"] == [[0, 6, 6], [0, 12, 2]]

        page.get_by_label("Attach images").set_input_files(tmp_path / "c.png")
        expect(page.locator("#problem")).to_contain_text("not an image")
        page.get_by_role("button", name="Detach").click()
        expect(page.locator("#counts")).to_have_text("33 tokens · 53 characters")
