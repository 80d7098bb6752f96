import pytest

import workbench as wb


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")

    def read(content, name="p.csv", **options):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return wb.read_prompts(folder / name, **options).to_dict("list")

    return read
