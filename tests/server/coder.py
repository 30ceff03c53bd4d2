import shutil

from tokenizers import Tokenizer

from tests.tiny import tiny_model


def write_coder(folder, family):
    """A random model that can fill in the middle, and has room for long prompts."""
    shutil.copytree(tiny_model(family, vocab_size=324, max_position_embeddings=4096).path, folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<file_sep>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
