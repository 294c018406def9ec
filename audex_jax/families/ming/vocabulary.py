"""Ming's tokenizer, from `tokenizer.json` or from Qwen2's `vocab.json` and `merges.txt`."""

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from audex_jax.checkpoint.hub.repository import Repository
from audex_jax.families.base import read_tokenizer
from audex_jax.text.tokenizer import PromptTokenizer
from modeling.config import LMConfig

QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_either_tokenizer(repository: Repository, lm: LMConfig) -> PromptTokenizer:
    if repository.has("tokenizer.json") or not repository.has("vocab.json"):
        return read_tokenizer(repository, lm)
    merges, added = repository.file("merges.txt"), _added_tokens(repository)

    def read(path: str) -> Tokenizer:
        vocabulary, pairs = models.BPE.read_file(path, str(merges))
        tokenizer = Tokenizer(models.BPE(vocabulary | added, pairs))  # which fixes their ids
        tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
        words = pre_tokenizers.Split(Regex(QWEN2_WORDS), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
        tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in added])
        return tokenizer

    return PromptTokenizer(repository.file("vocab.json"), lm.vocab_size, read)


def _added_tokens(repository: Repository) -> dict[str, int]:
    listed = repository.config("tokenizer_config.json").section("added_tokens_decoder")
    if not listed.fields:
        older = repository.config("added_tokens.json")
        return {token: older.size(token, low=0) for token in older.fields}
    if not all(map(str.isdecimal, listed.fields)):
        listed.refuse("its keys should be ids")
    return {listed.section(key).get("content", str): int(key) for key in listed.fields}
