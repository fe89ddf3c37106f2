"""Small random transformers models, and references to hold packed ones against."""

import copy
import json

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

_DECODER = dict(
    vocab_size=101, hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=2, pad_token_id=0, bos_token_id=1, eos_token_id=2, max_position_embeddings=64,
)  # fmt: skip
_MOE = _DECODER | dict(num_experts_per_tok=2, head_dim=16)
ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", _DECODER | dict(tie_word_embeddings=False)),
    "qwen2": ("Qwen2ForCausalLM", _DECODER | dict(tie_word_embeddings=True)),
    "qwen3": ("Qwen3ForCausalLM", _DECODER | dict(head_dim=16)),
    "mistral": ("MistralForCausalLM", _DECODER),
    "phi3": ("Phi3ForCausalLM", _DECODER),
    "gemma2": ("Gemma2ForCausalLM", _DECODER | dict(head_dim=16)),
    "gemma3": ("Gemma3ForCausalLM", _DECODER | dict(head_dim=16)),
    "lfm2": ("Lfm2ForCausalLM", _DECODER),
    "olmoe": ("OlmoeForCausalLM", _MOE | dict(num_experts=4, intermediate_size=64)),
    "gpt2": ("GPT2LMHeadModel", dict(vocab_size=101, n_embd=64, n_layer=2, n_head=4, bos_token_id=1, eos_token_id=2)),
    "bert": ("BertForMaskedLM", _DECODER),
    "nomic_bert": ("NomicBertForMaskedLM", _DECODER | dict(num_key_value_heads=4)),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _MOE | dict(num_experts=4, moe_intermediate_size=64)),
    "mixtral": ("MixtralForCausalLM", _MOE | dict(num_local_experts=3)),
    "gpt_oss": (
        "GptOssForCausalLM",
        _MOE | dict(num_local_experts=4, intermediate_size=64, max_position_embeddings=131072),
    ),
    "llama4": ("Llama4ForCausalLM", _MOE | dict(num_local_experts=4, intermediate_size_mlp=96)),
}
# These differ from those above only in how they generate.
_DECODERS = {
    "gemma": ("GemmaForCausalLM", _DECODER),
    "starcoder2": ("Starcoder2ForCausalLM", _DECODER),
    "vaultgemma": ("VaultGemmaForCausalLM", _DECODER),
    "exaone4": ("Exaone4ForCausalLM", _DECODER),
}
INPUT_IDS = torch.randint(3, 101, (2, 9), generator=torch.Generator().manual_seed(1))


def tiny_model(architecture="llama", dtype=torch.float32, **settings):
    name, defaults = (ARCHITECTURES | _DECODERS)[architecture]
    cls = getattr(transformers, name)
    torch.manual_seed(0)
    model = cls(cls.config_class(**defaults | settings))
    with torch.no_grad():
        # Biases start at zero and sibling layers equally large, which would hide mistakes with either.
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.05 * (0.5 + torch.rand(())))
    return model.to(dtype).eval()


def tiny_tokenizer():
    """One token for each printable ASCII character."""
    vocabulary = {token: index for index, token in enumerate(["<unk>", "<s>", "</s>", *map(chr, range(32, 127))])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def logits(model):
    with torch.no_grad():
        return model(INPUT_IDS.to(model.device)).logits.float().cpu()


def distance(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def dequantized(original, packed):
    """`original`, in stock transformers modules, with the weights that `packed` holds."""
    reference = copy.deepcopy(original)
    for name, module in reference.named_modules():
        if not list(module.parameters(recurse=False)):
            continue
        twin = packed.get_submodule(name)
        if isinstance(twin, torch.nn.Linear) and hasattr(twin, "dequantize"):
            weight = twin.dequantize(torch.float32).cpu()
            module.weight = torch.nn.Parameter(weight if isinstance(module, torch.nn.Linear) else weight.T)
        elif type(twin).__name__ == "FP4Experts":
            transposed = getattr(module, "is_transposed", True)
            for key, stack in (("gate_up_proj", twin.up), ("down_proj", twin.down)):
                weight = stack.dequantize(torch.float32).cpu()
                getattr(module, key).data = (weight.mT if transposed else weight).contiguous()
    return reference


def edit_tensors(folder, edit):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


def all_tensors(folder):
    return {key: t for path in folder.glob("model*.safetensors") for key, t in load_file(path).items()}


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_same_tensors(first, second):
    assert first.keys() == second.keys()
    for key, tensor in first.items():
        assert (tensor.dtype, tensor.shape) == (second[key].dtype, second[key].shape), key
        assert tensor.flatten().view(torch.uint8).equal(second[key].flatten().view(torch.uint8)), key


def stored_bytes(module):
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
