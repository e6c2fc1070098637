"""Folders of tiny models with random weights, as `save_pretrained` writes them."""

import json
import random

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = [f"w{n}" for n in range(60)]
SPECIAL = {"pad_token": "[PAD]", "eos_token": "[END]", "bos_token": "[GO]", "unk_token": "[UNK]"}
IDS = {"vocab_size": 64, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 64, "initializer_range": 0.2}


def tokenizer():
    vocabulary = {word: n for n, word in enumerate([*SPECIAL.values(), *WORDS])}
    backend = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing("[GO] $A", special_tokens=[("[GO]", 2)])
    names = ["input_ids", "attention_mask"]
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=names, **SPECIAL)


def lines(count=96, lengths=(4, 8), seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.choice(lengths))) for _ in range(count)]


def bert(kind=hf.BertModel, **options):
    torch.manual_seed(0)
    return kind(hf.BertConfig(**IDS, **SIZES | options, max_position_embeddings=40)).eval()


def llama():
    torch.manual_seed(0)
    config = hf.LlamaConfig(**IDS, **SIZES, max_position_embeddings=40, tie_word_embeddings=True)
    return hf.LlamaForCausalLM(config).eval()


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    return hf.T5ForConditionalGeneration(
        hf.T5Config(**IDS, **sizes, decoder_start_token_id=0)
    ).eval()


def saved(folder, model, processor=None):
    model.save_pretrained(folder)
    (processor or tokenizer()).save_pretrained(folder)
    return folder


def with_pooling(folder, mode="mean_tokens", modules=("Transformer", "Pooling", "Normalize")):
    listed = [{"type": f"sentence_transformers.models.{module}"} for module in modules]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{mode}": True}))
    return folder
