"""Ming's tokenizer, from `tokenizer.json` or from Qwen2's `vocab.json` and `merges.txt`."""

from functools import partial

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
    """Read `tokenizer.json`, or without one build the tokenizer from Qwen2's files."""
    if repository.has("tokenizer.json") or not repository.has("vocab.json"):
        return read_tokenizer(repository, lm)
    build = partial(
        _build_qwen2_tokenizer,
        merges_file=str(repository.file("merges.txt")),
        added_tokens=_read_added_tokens(repository),
    )
    return PromptTokenizer(repository.file("vocab.json"), lm.vocab_size, build, repository.name)


def _build_qwen2_tokenizer(
    vocab_file: str, merges_file: str, added_tokens: dict[str, int]
) -> Tokenizer:
    vocabulary, merges = models.BPE.read_file(vocab_file, merges_file)
    # The added tokens join the vocabulary too, which fixes their ids.
    tokenizer = Tokenizer(models.BPE(vocabulary | added_tokens, merges))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel()
    split_words = pre_tokenizers.Split(Regex(QWEN2_WORDS), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split_words, to_bytes])
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in added_tokens])
    return tokenizer


def _read_added_tokens(repository: Repository) -> dict[str, int]:
    """The id of each special token, from the tokenizer's config or else `added_tokens.json`."""
    by_id = repository.config("tokenizer_config.json").section("added_tokens_decoder")
    if not by_id.fields:
        by_token = repository.config("added_tokens.json")
        return {token: by_token.size(token, low=0) for token in by_token.fields}
    if not all(key.isdecimal() for key in by_id.fields):
        by_id.refuse("its keys should be ids")
    return {by_id.section(key).get("content", str): int(key) for key in by_id.fields}
