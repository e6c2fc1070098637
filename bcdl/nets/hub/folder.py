"""Which attachments are files of a model's folder, and where they lie in it. No torch."""

from collections.abc import Mapping

# Those of sentence-transformers. An attachment's name has a dot for the slash.
MODULES, OPTIONS, POOLING, PROMPTS = SENTENCE_FILES = (
    "modules.json",
    "sentence_bert_config.json",
    "1_Pooling/config.json",
    "config_sentence_transformers.json",
)
TEMPLATES = "additional_chat_templates"  # a folder
DATA = (".json", ".txt", ".jinja", ".model", ".spm", ".codes", ".tiktoken")  # and so no code
_OWN = ("graph.json", "widths.json")  # bcdl's


def folder_of(attachments: Mapping[str, bytes]) -> dict[str, bytes]:
    """By their places."""
    places = {file.replace("/", "."): file for file in SENTENCE_FILES}
    for name in attachments:
        if name.startswith(f"{TEMPLATES}.") and name.endswith(".jinja"):
            places[name] = name.replace(".", "/", 1)
    names = (name for name in attachments if name.endswith(DATA) and name not in _OWN)
    return {places.get(name, name): attachments[name] for name in names}
