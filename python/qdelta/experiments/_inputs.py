"""The text, the device and the model that a command is given."""

import hashlib
import importlib
import unicodedata
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import qdelta.lm  # noqa: F401 (registers the model)
from qdelta import Error
from qdelta._call import bad

# A bound on the length of an average token, by which only the start of a long text is encoded.
CHARACTERS_PER_TOKEN = 16


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise Error(f"{path} is not UTF-8, so save it as that: {error}") from None
    if "\0" in text:
        raise Error(f"{path} has NUL bytes, as UTF-16 and binary files do, so save it as UTF-8")
    return unicodedata.normalize("NFC", text)


def digest(text: str) -> str:
    return f"SHA-256 {hashlib.sha256(text.encode()).hexdigest()}"


def chosen_device(name: str | None) -> str:
    if name == "cuda" and not torch.cuda.is_available():
        raise bad("--device", "cpu, because torch finds no GPU", name)
    return name or ("cuda" if torch.cuda.is_available() else "cpu")


def load_model(name: str, fla: bool, device: str) -> tuple[Any, Any]:
    """In float32, and its tokenizer."""
    if fla:
        importlib.import_module("fla.models")
    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(name)
    except ValueError as error:
        raise Error(f"cannot load {name} (a model of FLA's classes needs --fla): {error}") from None
    return model.to(device).eval(), tokenizer


def fingerprint(model: torch.nn.Module) -> str:
    """From the first entries of each parameter, which any training changes."""
    return digest(repr([parameter.flatten()[:64].tolist() for parameter in model.parameters()]))
