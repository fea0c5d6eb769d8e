"""A tokenizer goes to another process by its content."""

import copy
import pickle
import shutil

from tests.support.loading import make_letter_tokenizer, run_python
from tests.support.oracle import save_tokenizer
from tokenport import Tokenizer


def test_a_used_tokenizer_needs_no_file_in_another_process(tmp_path):
    (directory := tmp_path / "model").mkdir()
    tokenizer = Tokenizer.load(
        save_tokenizer(make_letter_tokenizer(), directory), device="cpu", max_length=2
    )
    fresh = pickle.dumps(tokenizer)
    tokenizer.decode(tokenizer.encode("a b").rows())
    assert tokenizer.reference.token_to_id("a") == 1
    assert pickle.dumps(tokenizer) == fresh
    shutil.rmtree(directory)
    assert copy.deepcopy(tokenizer).encode("c")["input_ids"].tolist() == [3]
    (tmp_path / "pickle").write_bytes(fresh)
    program = (
        "import pickle, sys; tokenizer = pickle.load(open(sys.argv[1], 'rb'));"
        "print(tokenizer.encode('c b a', truncation=True)['input_ids'], tokenizer.devices)"
    )
    assert run_python("-c", program, str(tmp_path / "pickle")) == "[3 2] ('cpu',)\n"
