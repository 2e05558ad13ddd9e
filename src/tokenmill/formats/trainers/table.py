"""Every trainer, by the names in `options.TRAINER_NAMES`. `base.py` explains the fields."""

from tokenmill.dataset.manifest import TokenizerInfo
from tokenmill.errors import UsageError
from tokenmill.formats.trainers.base import Trainer

_GPT2_IDS = 50_257
_IN_ORDER = 'args.train_sampling_strategy = "sequential"  # the rows are mixed already{if_mix}'


def _pad_is_not_scored(tokenizer: TokenizerInfo, eod: int | None) -> str | None:
    if eod is None or eod != tokenizer.pad:
        return None
    return (
        f"The separator, {eod}, is also the pad token, which this trainer leaves out of the loss of text. "
        "For the model to learn where a text ends, give the trainer's tokenizer another pad token, or "
        "choose another separator with --eod."
    )


def _pad_is_not_scored_unless_eos(tokenizer: TokenizerInfo, eod: int | None) -> str | None:
    return None if eod == tokenizer.eos else _pad_is_not_scored(tokenizer, eod)


def _loads_by_name(tokenizer: TokenizerInfo, eod: int | None) -> None:
    name = tokenizer.name
    if "/" not in name or name.endswith(".json") or "@" in name or "|" in name or "://" in name:
        raise UsageError(
            f"nanotron loads the tokenizer that the files name with transformers, which cannot load {name}. "
            "Build with a Hub id, OWNER/NAME without a revision, or with a local folder."
        )


def _is_gpt2(tokenizer: TokenizerInfo, eod: int | None) -> None:
    if (tokenizer.vocab_size, eod) != (_GPT2_IDS, _GPT2_IDS - 1):
        raise UsageError(
            "modded-nanogpt is written for GPT-2's ids, and finds documents by 50256. "
            "Build with --tokenizer openai-community/gpt2, and without --eod."
        )


def _olmo(config: str, *settings: str) -> tuple[str, ...]:
    return (
        f"from olmo_core.data import NumpyDatasetDType, {config}, TokenizerConfig\n",
        f"dataset_config = {config}(",
        '    paths=["{path}/{train}/token_ids_part_*.npy"],',
        '    label_mask_paths=["{path}/{train}/labels_mask_*.npy"],{if_mask}',
        "    expand_glob=True,\n    dtype=NumpyDatasetDType.{dtype},\n    sequence_length={seq_len},",
        "    tokenizer=TokenizerConfig(vocab_size={vocab_size}, eos_token_id={eod}, pad_token_id={pad}),",
        '    work_dir="olmo-work",',
        *(f"    {setting}," for setting in settings),
        ")",
    )


def _foundry(loader: str, *settings: str) -> tuple[str, ...]:
    def section(key: str, split: str, trains: str, shuffles: str) -> str:
        # Its fine-tuning loader takes `local` without `remote` only as one of the streams.
        stream = ["streams:", "  data:", '    local: "{path}"', f'    split: "{split}"']
        dataset = [*stream, "max_seq_len: {seq_len}", f"shuffle: {shuffles}"]
        own = [f"name: {loader}", f"drop_last: {trains}", "num_workers: 8", "dataset:"]
        return "\n  ".join([f"{key}:", *own, *(f"  {line}" for line in (*dataset, *settings))])

    return (
        "max_seq_len: {seq_len}",
        section("train_loader", "{train}", "true", "{shuffle}"),
        section("eval_loader", "{val}", "false", "false"),
    )


def _trl(settings: str) -> tuple[str, ...]:
    return (
        "from datasets import load_dataset\nfrom trl import SFTConfig, SFTTrainer\n",
        'data = load_dataset("{path}")',
        f"args = SFTConfig({settings})",
        _IN_ORDER,
        'trainer = SFTTrainer(model, args, train_dataset=data["{train}"]){if_no_val}',
        'trainer = SFTTrainer(model, args, train_dataset=data["{train}"], eval_dataset=data["{val}"])',
    )


# fmt: off
TRAINERS = {
    "hf": Trainer(title="Hugging Face's Trainer", format="native", text="stream", chat="stream",
        best_fit=True, language="python", lines=(
            "import tokenmill\nfrom tokenmill.torch import CausalLMDataset",
            "from transformers import Trainer\n",
            'rows = dict(seq_len={seq_len}, row_len={row_len}, pack="{pack}")',
            'rows["overlong"] = "{overlong}"',
            'train = CausalLMDataset(tokenmill.open("{path}", "{train}", **rows))',
            'val = CausalLMDataset(tokenmill.open("{path}", "{val}", **rows))',
            _IN_ORDER,
            "trainer = Trainer(model, args, train_dataset=train){if_no_val}",
            "trainer = Trainer(model, args, train_dataset=train, eval_dataset=val){if_val}")),
    "trl": Trainer(title="TRL", format="parquet", chat="rows", best_fit=True,
        language="python", lines=_trl("packing=False, max_length=None"),
        chat_lines=_trl("packing=False, max_length=None, padding_free=True")),
    "axolotl": Trainer(title="Axolotl", format="parquet", text="documents", chat="documents",
        attention_mask=True, language="yaml", lines=(
            "sequence_len: {seq_len}",
            'datasets:\n  - path: "{path}"\n    split: "{train}"\n    type:',
            'test_datasets:\n  - path: "{path}"\n    split: "{val}"\n    type:',
            "val_set_size: 0")),
    "litgpt": Trainer(title="litgpt", format="litdata", needs_validation=True, language="sh", lines=(
            "litgpt pretrain MODEL --train.max_seq_length {seq_len}",
            '--data LitData --data.data_path "{path}"',
            '--data.split_names "[\'{train}\', \'{val}\']"')),
    "llm-foundry": Trainer(title="LLM Foundry", format="mds", chat="documents", check=_pad_is_not_scored,
        language="yaml", lines=_foundry("text"),
        chat_lines=_foundry("finetuning", "decoder_only_format: true", "target_responses: all"),
        notes=("LLM Foundry ends each conversation with its tokenizer's EOS, and trains it.{if_mask}",)),
    "olmo": Trainer(title="OLMo-core", format="olmo", chat="documents", separator="required",
        language="python", lines=_olmo("NumpyFSLDatasetConfig"),
        chat_lines=_olmo(
            "NumpyPackedFSLDatasetConfig", "use_array_if_local=False", "generate_doc_lengths=True")),
    "megatron": Trainer(title="Megatron-LM", format="megatron", text="stream", seq_len="optional",
        one_file=True, check=_pad_is_not_scored_unless_eos, language="sh", lines=(
            'torchrun pretrain_gpt.py "${{MODEL_ARGS[@]}}"',
            "--seq-length {seq_len}",
            '--train-data-path "{path}/{train}_text_document"',
            '--valid-data-path "{path}/{val}_text_document"',
            '--test-data-path "{path}/{test_or_val}_text_document"',
            "--eval-iters 0{if_no_val}")),
    "neox": Trainer(title="GPT-NeoX", format="megatron", text="stream", seq_len="optional", one_file=True,
        language="yaml", lines=(
            '"data_impl": "mmap",',
            '"seq_length": {seq_len},',
            '"data_path": "{path}/{train}_text_document",{if_no_val}',
            '"train_data_paths": ["{path}/{train}_text_document"],{if_val}',
            '"valid_data_paths": ["{path}/{val}_text_document"],',
            '"test_data_paths": ["{path}/{test_or_val}_text_document"],'),
        notes=("GPT-NeoX holds out a part of data_path itself, as its setting `split` says.{if_no_val}",)),
    "nanotron": Trainer(title="nanotron", format="datatrove", separator="eos", check=_loads_by_name,
        language="yaml", lines=(
            'tokenizer:\n  tokenizer_name_or_path: "{tokenizer}"',
            "model:\n  model_config:\n    vocab_size: {vocab_size}",
            "tokens:\n  sequence_length: {seq_len}",
            "data_stages:\n  - name: main\n    start_training_step: 1\n    data:\n      seed: 42",
            '      dataset:\n        dataset_folder: "{path}/{train}"'),
        notes=("Start nanotron where {tokenizer} is the tokenizer's folder.{if_local_tokenizer}",)),
    "maxtext": Trainer(title="MaxText", format="megatron", text="stream", seq_len="optional", one_file=True,
        separator="required", language="yaml", lines=(
            "dataset_type: grain\ngrain_file_type: mmap_npy\nmmap_eod_id: {eod}",
            "max_target_length: {seq_len}",
            'grain_train_files: "{path}/.maxtext|{path}/{train}_text_document"',
            'grain_eval_files: "{path}/.maxtext|{path}/{val}_text_document"'),
        notes=("MaxText writes its own index to the folder before the bar.",)),
    "nanogpt": Trainer(title="nanoGPT", format="raw", dtype="uint16", text="stream", seq_len="optional",
        one_file=True, needs_validation=True, fixed_names=True, most_ids=1 << 16,
        language="sh", lines=('python train.py --dataset="{path}"', "--block_size={seq_len}"),
        notes=("In train.py, raise the default vocab_size from 50304 to {vocab_size}.{if_above_50304}",)),
    "modded-nanogpt": Trainer(title="modded-nanogpt", format="llmc", dtype="uint16", text="stream",
        seq_len="never", least_shards=2, needs_validation=True, most_ids=_GPT2_IDS, check=_is_gpt2,
        language="python", lines=(
            'train_files: str = "{path}/tokens_{train}_??????.bin"',
            'val_files: str = "{path}/tokens_{val}_??????.bin"'),
        notes=("In Hyperparameters, in train_gpt.py. Keep val_tokens there below {val_tokens}.",)),
    "llmc": Trainer(title="llm.c", format="llmc", dtype="uint16", text="stream", seq_len="optional",
        needs_validation=True, most_ids=_GPT2_IDS, language="sh", lines=(
            './train_gpt2cu -i "{path}/tokens_{train}_??????.bin"',
            '-j "{path}/tokens_{val}_??????.bin"',
            "-t {seq_len}")),
    "forager": Trainer(title="Data Forager", format="forager", dtype="uint32", chat="rows", best_fit=True,
        language="python", lines=(
            "import numpy as np\nfrom data_forager.datasets.tokens import TokensDataset\n",
            'train = TokensDataset.create_from_index_on_filesystem("{path}/{train}", token_dtype=np.uint32)',
            'val = TokensDataset.create_from_index_on_filesystem("{path}/{val}", token_dtype=np.uint32)'),
        chat_lines=(
            "from data_forager.datasets.tokens_with_aux import TokensWithAuxDataset\n",
            'train = TokensWithAuxDataset.create_from_index_on_filesystem("{path}/{train}")',
            'val = TokensWithAuxDataset.create_from_index_on_filesystem("{path}/{val}")')),
    "grain": Trainer(title="Grain", format="arrayrecord", language="python", lines=(
            "from pathlib import Path\n\nimport grain\nimport numpy as np\n",
            "def rows(folder):",
            '    shards = sorted(map(str, Path(folder).glob("shard_*.arrayrecord")))',
            "    records = grain.MapDataset.source(grain.sources.ArrayRecordDataSource(shards))",
            "    return records.map(lambda record: np.frombuffer(record, np.{dtype}))\n",
            'train = rows("{path}{train_folder}").shuffle(seed=0){if_no_mix}',
            'train = rows("{path}{train_folder}"){if_mix}',
            'val = rows("{path}/{val}")'),
        notes=("A row has one id more than the sequence length: inputs are row[:-1], and labels row[1:].",)),
    "oxidizr": Trainer(title="oxidizr", format="raw", dtype="uint32", text="stream", seq_len="optional",
        one_file=True, language="sh", lines=('oxidizr train -f model.yaml -d "{path}/{train}.bin"',),
        notes=("In model.yaml, vocab_size must be at least {vocab_size}.", "Set max_seq_len to {seq_len}.")),
}
# fmt: on
