"""Tokenizers and chat templates against transformers."""

import json
from pathlib import Path

import pytest
import tokenizers
from samples import DISTILGPT2, LLAMA, SMOLLM2, chat, model_folder, require_hub_model
from transformers import AutoTokenizer
from treadle import InputError, Source
from treadle.model.template import Chat
from treadle.model.tokenizer import Tokenizer, byte_tokenizer_files

TEXTS = ["a  123 + 45\n\n7 x", " naïve 日本語 🙂\t", "it's <|endoftext|> , ok .", "<s>a b</s> b"]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "<é> & 'x'"}}]

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("cli")]


def byte_folder(**config):
    Path("m").mkdir()
    Path("m/config.json").write_text(json.dumps(LLAMA))
    files = byte_tokenizer_files()
    Path("m/tokenizer.json").write_bytes(files["tokenizer.json"])
    config = json.loads(files["tokenizer_config.json"]) | config
    Path("m/tokenizer_config.json").write_text(json.dumps(config))
    return "m"


def assert_same_tokens(path, *texts):
    ours, theirs = Source(path, init="random").tokenizer, AutoTokenizer.from_pretrained(path)
    assert ours.eos == theirs.eos_token_id
    for text in (*TEXTS, *texts):
        ids = theirs(text, add_special_tokens=False).input_ids
        assert ours.split(text)[0] == ids
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    assert ours.encode(TEXTS[0]) == theirs(TEXTS[0]).input_ids


@pytest.mark.parametrize("name", [SMOLLM2, DISTILGPT2])
def test_published_tokenizers_give_the_ids_of_transformers(name):
    require_hub_model(name)
    assert_same_tokens(name)


def test_a_vocabulary_and_merges_stand_in_for_tokenizer_json():
    require_hub_model(DISTILGPT2)
    Path("m").mkdir()
    for name in ("config.json", "vocab.json", "merges.txt"):
        Path("m", name).write_bytes((Source(DISTILGPT2, init="random").folder / name).read_bytes())
    assert_same_tokens("m")


@pytest.mark.parametrize("kind", ["LlamaTokenizer", "CodeLlamaTokenizer"])
def test_a_sentencepiece_style_tokenizer_gives_the_ids_of_transformers(kind):
    byte_folder(tokenizer_class=kind, eos_token="</s>", pad_token=None)
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), "▁", "a", "b", "▁b"]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("▁", "b")], byte_fallback=True))
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    backend.enable_truncation(4)
    backend.save("m/tokenizer.json")
    assert_same_tokens("m", "a▁<EOT> b")


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "Qwen2Tokenizer", "Qwen3_5Tokenizer"])
def test_each_family_splits_text_by_the_class_that_transformers_takes_for_it(kind):
    text = "In 2023:\n\nf(x) \u0939\u093f\u0928\u094d\u0926\u0940"
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    alphabet = backend.pre_tokenizer.alphabet()
    backend.train_from_iterator([text], tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet))
    files = {
        "tokenizer.json": backend.to_str().encode(),
        "tokenizer_config.json": json.dumps({"tokenizer_class": kind}).encode(),
    }
    for name, data in files.items():
        Path(name).write_bytes(data)
    for family in (
        *("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "gemma3", "gemma4"),
        *("gpt_oss", "mistral", "mistral3", "ministral3", "lfm2", "phi3", "smollm3", "olmo3"),
        "glm4_moe",
    ):
        Path("config.json").write_text(json.dumps({"model_type": family}))
        theirs = AutoTokenizer.from_pretrained(".").encode(text, add_special_tokens=False)
        assert Tokenizer(files, family).split(text)[0] == theirs, family


def test_tokens_that_only_the_config_declares_are_added():
    assert_same_tokens(byte_folder(eos_token="<|endoftext|>", additional_special_tokens=["<s>"]))


def test_the_built_in_tokenizer_gives_each_byte_its_value():
    tokenizer, text = Source(config=LLAMA).tokenizer, "".join(map(chr, range(300))) + "🙂"
    assert tokenizer.encode(text) == list(text.encode())
    assert tokenizer.decode([*text.encode(), tokenizer.eos]) == text


@pytest.mark.parametrize(
    "template",
    [
        "{{ tools | tojson }}{{ tools[0] | tojson(indent=1, sort_keys=true) }}{{ documents }}",
        "{% for m in messages %}\n  {% if loop.first %}{% continue %}{% endif %}\n"
        "{{ m.content }}{{ eos_token }}{{ bos_token }}\n{% break %}{% endfor %}\n",
        "{% for m in messages %}{% generation %} {{ m.content }}{% endgeneration %}{% endfor %}",
        "{{ strftime_now('%Y') }}{{ mood }}{{ add_generation_prompt }}",
        [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}],
    ],
)
def test_templates_render_as_in_transformers(template):
    path, messages = byte_folder(chat_template=template), chat("a", "b", "c")
    ours = Source(path, init="random", chat_template_kwargs={"mood": "calm"}).template
    theirs = AutoTokenizer.from_pretrained(path).apply_chat_template(
        messages, tools=TOOLS, add_generation_prompt=True, tokenize=False, mood="calm"
    )
    assert ours.render(Chat(messages, {"tools": TOOLS}), prompt=True) == theirs


def test_the_users_template_outranks_the_folders_file_and_that_the_config():
    def rendered(**options):
        return Source("m", init="random", **options).template.render(Chat([]))

    byte_folder(chat_template="config")
    Path("m/chat_template.jinja").write_text("file")
    Path("mine.jinja").write_text("mine")
    assert (rendered(), rendered(chat_template="mine.jinja")) == ("file", "mine")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("a\n{% if %}", "line 2: not valid Jinja"),
        (None, "set data.chat_template"),
        (["unnamed", {"name": "default"}], "set data.chat_template"),
    ],
)
def test_a_failing_template_is_the_users_mistake(template, message):
    source = Source(byte_folder(chat_template=template), init="random")
    with pytest.raises(InputError, match=message):
        source.template.render(Chat(chat("a")))


def test_the_config_names_more_tokens_and_says_how_they_match():
    token = {
        "content": "<|user|>",
        "rstrip": True,
        "lstrip": False,
        "normalized": False,
        "special": True,
    }
    extra = {"image_token": "<img>"}
    path = byte_folder(added_tokens_decoder={"258": token}, extra_special_tokens=extra)
    assert_same_tokens(path, "a<img> <|user|>  b")
    assert Source(path, init="random").tokenizer.special_tokens["image_token"] == "<img>"


def test_special_tokens_may_be_split_like_other_text():
    assert_same_tokens(byte_folder(split_special_tokens=True), "a<|user|>b")


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_added_tokens_and_a_bos_count_beside_a_vocabulary(kind):
    byte_folder(
        tokenizer_class=kind,
        add_bos_token=True,
        bos_token="<s>",
        eos_token="</s>",
        unk_token=None,
        pad_token=None,
    )
    vocabulary = json.loads(Path("m/tokenizer.json").read_text())["model"]["vocab"]
    Path("m/tokenizer.json").unlink()
    Path("m/vocab.json").write_text(json.dumps(vocabulary | {"12": 256}))
    Path("m/merges.txt").write_text("#version: 0.2\n1 2\n")
    Path("m/added_tokens.json").write_text('{"<new>": 258, "</s>": 257, "<s>": 259}')
    assert_same_tokens("m", "a<new>b</s>")


def test_an_adapters_own_tokenizer_is_taken_whole():
    base = Source(model_folder("base", LLAMA), lora={})
    base.export_adapter(base.load(), "adapter")
    Path("adapter/chat_template.jinja").unlink()
    Path("adapter/tokenizer_config.json").write_text('{"chat_template": "own"}')
    theirs = AutoTokenizer.from_pretrained("adapter").apply_chat_template(chat("a"), tokenize=False)
    assert Source("adapter").template.render(Chat(chat("a"))) == theirs == "own"
