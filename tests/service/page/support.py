"""Actions and assertions on the page."""

import json
import os
import subprocess

from playwright.sync_api import expect


def wait_for_result(page):
    expect(page.locator("#result")).to_have_attribute("aria-busy", "false")
    return page


def fill_form(page, model=None, **fields):
    if model:
        page.select_option("#model", model)
    for name, value in fields.items():
        page.fill(f"#{name}", str(value))
    wait_for_result(page)


def select_view(page, name):
    page.get_by_role("radio", name=name).check()
    wait_for_result(page)


def get_texts(page, selector):
    return page.locator(selector).all_text_contents()


def run_command(command, **variables):
    shell = subprocess.run(
        "sh", input=command.encode(), env=os.environ | variables, capture_output=True, check=True
    )
    return json.loads(shell.stdout)


def expect_field_error(page, field, message):
    expect(page.locator(field)).to_have_attribute("aria-invalid", "true")
    expect(page.locator(f"form > :has({field}) + [role=alert]")).to_contain_text(message)
    assert get_texts(page, ".token") == []
